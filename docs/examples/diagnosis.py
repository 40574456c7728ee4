"""Find out why a car will not start, with a small Bayesian network.

Give a file name, such as diagnosis.png, to get a picture too.
"""

import math
import sys

import distbp

# A table has one axis per variable of its scope: the parents, then the child.
car = distbp.Model(
    {
        "battery": ["good", "flat"],
        "tank": ["has fuel", "empty"],
        "starter": ["good", "broken"],
        "lights": ["bright", "dim"],
        "gauge": ["up", "zero"],
        "cranks": ["yes", "no"],
        "starts": ["yes", "no"],
    },
    [
        (["battery"], [0.95, 0.05]),
        (["tank"], [0.97, 0.03]),
        (["starter"], [0.99, 0.01]),
        (["battery", "lights"], [[0.98, 0.02], [0.1, 0.9]]),
        (["battery", "tank", "gauge"], [[[0.98, 0.02], [0.05, 0.95]], [[0.3, 0.7], [0.01, 0.99]]]),
        (["battery", "starter", "cranks"], [[[1, 0], [0.05, 0.95]], [[0.1, 0.9], [0, 1]]]),
        (["cranks", "tank", "starts"], [[[0.995, 0.005], [0, 1]], [[0, 1], [0, 1]]]),
    ],
    bayesian=True,
)
faults = {"battery": "flat", "tank": "empty", "starter": "broken"}

evidence = {}
for variable, state in [("starts", "no"), ("gauge", "zero"), ("lights", "bright")]:
    evidence[variable] = state
    result = distbp.marginals(car, evidence)
    chances = ", ".join(f"{part} {fault} {result[part][1]:.1%}" for part, fault in faults.items())
    print(f"after {variable} = {state}: {chances}")
print(f"these findings have probability {math.exp(result.log_z):.4f}")

best = distbp.most_probable(car, evidence).assignment
explanation = [part for part in faults if best[car.index(part)] == 1]
print("the most probable explanation:", ", ".join(f"{part} {faults[part]}" for part in explanation))
assert result.exact
assert explanation == ["tank"]

if len(sys.argv) > 1:
    distbp.plots.save(distbp.plots.marginals(result), sys.argv[1])
