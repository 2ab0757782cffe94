"""Named models under Estimator: specs, hooks, estimators and the predictor. See docs/api.md.

Importing this corrects every Estimator of the process; see `corrections`.
"""

from meshipu.compat.imports import mend_imports

mend_imports()

from meshipu.estimator import corrections  # noqa: E402

corrections.apply()
