"""Named models under Estimator: specs, hooks, estimators and the predictor. See docs/api.md."""

from meshipu.compat.imports import mend_imports

mend_imports()
