"""scikit-learn's estimator protocol, met without importing it."""

import inspect
import sys
from typing import Any, Literal, Self, get_args

from .._options import one_of

Output = Literal["default", "pandas", "polars", "pyarrow"]


class Protocol:
    """Parameters, tags, output settings and metadata routing."""

    @classmethod
    def _defaults(cls) -> dict[str, Any]:
        parameters = inspect.signature(cls).parameters
        return {name: each.default for name, each in parameters.items()}

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments by name."""
        return {name: getattr(self, name) for name in self._defaults()}

    def set_params(self, **params: Any) -> Self:
        """Change constructor arguments, and return the estimator."""
        known = tuple(self._defaults())
        if unknown := sorted(params.keys() - known):
            raise ValueError(
                f"Invalid parameter {unknown[0]!r} for {type(self).__name__}. Valid "
                f"parameters are: {', '.join(known)}."
            )
        vars(self).update(params)
        return self

    def set_output(self, *, transform: Output | None = None) -> Self:
        """Make `transform` return `"pandas"`, `"polars"` or `"pyarrow"` frames.

        `"default"` restores arrays, and None changes nothing.
        """
        if transform is not None:
            # scikit-learn's clone carries an attribute of this name over.
            library = one_of("transform", transform, get_args(Output))
            self._sklearn_output_config = {"transform": library}
        return self

    def _output(self) -> str:
        if config := getattr(self, "_sklearn_output_config", None):
            return str(config["transform"])
        get_config: Any = getattr(sys.modules.get("sklearn"), "get_config", dict)
        return str(get_config().get("transform_output", "default"))

    def set_fit_request(self, *, sample_weight: bool | str | None) -> Self:
        """Say whether, or under which name, scikit-learn routes weights to `fit`.

        Unless this is called, it routes `sample_weight`.
        """
        self._metadata_request = self._request(sample_weight)
        return self

    def get_metadata_routing(self) -> Any:
        """Return the request that scikit-learn's metadata routing reads."""
        return getattr(self, "_metadata_request", None) or self._request(True)

    def _request(self, alias: bool | str | None) -> Any:
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(owner=type(self).__name__)
        for method in ("fit", "partial_fit"):
            if hasattr(self, method):
                getattr(request, method).add_request(param="sample_weight", alias=alias)
        return request

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True),
        )

    def __repr__(self) -> str:
        changed = (
            f"{name}={getattr(self, name)!r}"
            for name, default in self._defaults().items()
            if repr(getattr(self, name)) != repr(default)
        )
        return f"{type(self).__name__}({', '.join(changed)})"


def checked_names(fitted: Any, input_features: Any) -> Any:
    """Return the names of a fit's features, checking those that a pipeline passes on."""
    d, names = fitted.n_features_in_, getattr(fitted, "feature_names_in_", None)
    if input_features is None:
        return [f"x{i}" for i in range(d)] if names is None else names
    if names is not None and list(input_features) != list(names):
        raise ValueError("input_features is not equal to feature_names_in_.")
    if len(input_features) != d:
        raise ValueError(
            "input_features should have length equal to number of features "
            f"({d}), got {len(input_features)}."
        )
    return input_features
