"""`variances` and `posterior` as the package offers them: a path stands for a folder of shards."""

from distbp.gaussian.variances import posterior as conditioning
from distbp.gaussian.variances import variances as marginalising
from distbp.linear import with_folders

variances = with_folders(marginalising.variances)
posterior = with_folders(conditioning.posterior)
