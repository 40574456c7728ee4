import numpy as np
import pytest

import distbp
from distbp import InputError, gallery
from distbp.cli.main import main

plots = pytest.importorskip("distbp.plots")


def run(schedule):
    A, b = gallery.membrane(20)
    delays = distbp.Delays(stall_probability=0.2, stall_sweeps=5)
    return distbp.solve(A, b, method="min-sum", workers=0, blocks=4, schedule=schedule, delays=delays)


def busy_share(figure):
    (ax,) = figure.axes
    start, end = ax.get_xlim()
    spans = [path.vertices[:, 0].clip(start, end) for bars in ax.collections for path in bars.get_paths()]
    return sum(map(np.ptp, spans)) / (4 * (end - start))


def test_activity_shows_sync_waiting_and_async_not():
    assert busy_share(plots.activity(run("sync"))) < 0.7
    assert busy_share(plots.activity(run("async"))) > 0.9


def test_history_draws_every_check():
    result = run("sync")
    (ax,) = plots.history({"$a_$": result}).axes
    assert ax.get_yscale() == "log"
    assert ax.lines[0].get_xydata().tolist() == [[check.seconds, check.residual] for check in result.history]
    assert len(plots.overview(result, lambda ax: plots.labelling([0, 1], ax=ax)).axes) == 3


def test_fields_keep_their_orientation():
    values = np.arange(24.0)
    assert plots.field(values, (4, 6)).axes[0].images[0].get_array().tolist() == values.reshape(4, 6).tolist()
    assert plots.field(values, (3, 2, 4)).axes[0].images[0].get_array()[0].tolist() == [8, 9, 10, 11]
    assert plots.field(values).axes[0].lines[0].get_ydata().tolist() == values.tolist()
    with pytest.raises(InputError, match="do not fill"):
        plots.field(values, (5, 5))


def test_partitions_mark_the_cut():
    small, large = gallery.poisson2d(4).matrix(), gallery.poisson2d(30).matrix()
    _, cut, _ = plots.partition(np.arange(16) // 8, small).axes[0].collections
    assert len(cut.get_segments()) == 4
    picture = plots.partition(np.arange(900) // 450, large).axes[0].images[0].get_array()
    rows, columns = np.nonzero(picture.sum(axis=2) == 0)
    assert len(rows)
    assert ((rows < 100) != (columns < 100)).all()


def test_names_stay_text(tmp_path):
    odd = r"$\frac{$<b>"
    model = distbp.Model({odd: ["$5_$", "_x"], "b": 2}, [([odd, "b"], [[1, 2], [3, 4]])])
    figure = plots.marginals(distbp.marginals(model))
    assert [text.get_text() for text in figure.axes[0].texts][:2] == ["$5_$: 0.30", "_x: 0.70"]
    for picture in (figure, plots.join_graph(distbp.join_graph(model, 2))):
        plots.save(picture, tmp_path / "p.svg")
        assert r"$\frac{$&lt;b&gt;" in (tmp_path / "p.svg").read_text()


def test_the_flag_writes_a_picture(tmp_path):
    assert (
        main(["solve", "--problem", "membrane", "--size", "20x30", "--plot", str(tmp_path / "run.PNG")]) == 0
    )
    assert (tmp_path / "run.PNG").read_bytes().startswith(b"\x89PNG")
