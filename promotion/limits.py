"""Every fixed number of the data checks and the gate, each with its reason. The rest are settings under `retrain`."""

from shardfit.core.limits import FEWEST_COMPARED_ROWS as FEWEST_COMPARED_ROWS

# ---- Comparing two models

# Rows are scored in this many runs of neighbours. Neighbours share a day or a customer, so single rows would
# understate the standard error.
FOLDS = 40
# Scoring more rows would take time, and narrow no interval that matters.
MOST_COMPARED_ROWS = 4_000
# Retraining with another seed moves an error by a few percent, so a loss counts from here.
CLEAR_LOSS = 0.08
# About a 95% interval.
CLEAR_ERRORS = 2.0
# The same where something else is wrong with the data. Harm is then likely, so less of it is asked for.
SUSPECT_LOSS = 0.03
SUSPECT_ERRORS = 1.0
# How much training anew moves a model's error is measured on its last promotions, once there are enough.
FEWEST_PROMOTIONS = 4
MOST_PROMOTIONS = 30
# A champion that was lucky beats several challengers, though the data is sound. After so many, a person should look.
MOST_UNLUCKY_NIGHTS = 2
# Erasures and corrections touch a percent or two of the old rows. From this share, history was rewritten.
REWRITTEN_SHARE = 0.05
# In standard errors of a correlation. Predictions that know nothing pass it about once in a thousand nights.
CLEAR_EVIDENCE = 3.0
# Within this share, a champion that is built again repeats its loss, also on another processor.
SAME_LOSS = 1e-3
# An error can come near zero, where any noise is a large share of it. A change is measured against at least this share
# of the error of a constant prediction.
LEAST_LOSS_SCALE = 0.1
# Labels no longer follow the inputs if predictions keep less than this share of their correlation with them.
KEPT_CORRELATION = 0.25

# ---- Checking columns

# Fewer rows than this have no distribution.
FEWEST_ROWS = 10
# A day or a month may hold one value by nature, but hardly for this many rows.
MANY_ROWS = 100
# A fault of a column must show in more than this share of the rows.
MOST = 0.5
# In days. A short history says little about which dates may come.
LEAST_DATE_ROOM = 1826
# Columns may have traded places if their distributions have each moved this far.
NOTABLE_SHIFT = 0.25
# And if each is this much nearer to the other's past than to its own.
SWAPPED_NEARNESS = 1 / 3
# Looking for such pairs takes time in the square of this.
MOST_PAIRED_COLUMNS = 12
# As the negative log of a chance. Many columns are checked in many files, night after night.
RARE_CHANCE = 14.0
# A column whose neighbouring rows are this alike follows a season or a trend.
TRENDING = 0.3
# One whose neighbours are this alike stays the same for many rows, as a month does.
BLOCKWISE = 0.9
# A fault in fewer rows than this share is a stray value, which a model clips.
NOTABLE_SHARE = 0.05
# A column has gone constant if it has lost all but this share of its other values.
KEPT_VARIETY = 0.1
# A column is varied if no value has more than this share of its rows. One value in most rows is then a fault too.
VARIED_SHARE = 0.2
# A flag may stay off in all new rows if it has been off before for this share of their number.
LONG_RUN = 1 / 8
# A counter may outgrow any bound, but not as fast as seconds that turn into milliseconds. Its limit is raised to this.
COUNTER_POWER = 3
# Texts are told by their commonest words only if those make up this share of them.
COMMON_WORDS = 0.2
# Small, middling and large values must all have moved by a factor, for that to be a change of unit.
COMPARED_QUANTILES = (0.25, 0.5, 0.75, 0.9)
# A message names no more columns than these.
MOST_SHOWN = 6
