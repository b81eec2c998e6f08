"""How an estimator becomes a file, a `state_dict` or a pickle, and back."""

from abc import ABC, abstractmethod
from typing import Any, Self

from .._backends import (
    HOST,
    ArraySpec,
    spec_of,
)
from .._docs import documented
from .._interop import labelled
from .._io import files, older, records, states
from .._io import labels as saved_labels
from .._io.records import Arrays, Header, Record
from .._options import (
    Options,
    axes,
)
from .._shapes import Axis
from .attributes import Attributes


class Saving(Attributes, ABC):
    feature_axis: Axis
    stack_axis: Axis = None
    feature_weight: Any

    @abstractmethod
    def _options(self) -> Options: ...

    @property
    def _axis(self) -> Axis:
        return axes(self.feature_axis)

    @property
    def _stack_axis(self) -> Axis:
        return axes(self.stack_axis, "stack_axis")

    @abstractmethod
    def _moved(self, spec: ArraySpec) -> object: ...

    @abstractmethod
    def _record(self) -> Record: ...

    @abstractmethod
    def _restore(self, header: Header, arrays: Arrays) -> None: ...

    @documented
    def save(self, path: files.File) -> None:
        """Write the options and the fit to a file that `anypca.load` reads.

        The file has the safetensors format. A path is written atomically, so a failure
        leaves any existing file as it was. A saved `IncrementalPCA` can take more
        batches after it is loaded. Of an xarray's attributes, only those that describe
        the values are saved, such as units.

        Parameters
        ----------
        path : str, path-like or binary file
            Where to write: a path, or a file that is open for writing.

        Raises
        ------
        OSError
            If the file cannot be written.
        """
        files.write(path, *self._saved(self._record()))

    @documented
    def state_dict(self) -> dict[str, Any]:
        """Return the options and the fit as a plain dict, for a checkpoint.

        The default `torch.load` reads the dict of a fit in torch or NumPy. For a fit
        in another library, call `to("cpu")` first. An estimator that is not fitted
        gives only its options.

        Returns
        -------
        dict
            The arrays, and one string that holds the options, for `load_state_dict`.
        """
        if self._state is None:
            return states.packed(*self._saved(({"fitted": False}, {})), HOST)
        header, arrays = self._saved(self._record())
        return states.packed(header, arrays, spec_of(records.example_of(arrays)))

    @documented
    def load_state_dict(self, state: Any) -> Self:
        """Restore the options and the fit from what `state_dict` returned.

        $load_state_dict
        """
        try:
            header, arrays = states.unpacked(state)
            if header["class"] != self._base().__name__:
                raise ValueError(f"it was made by {header['class']}")
            other = self._base()._from_saved(header, arrays)
            if other._state is not None:
                # `torch.load` may have put the arrays on another device.
                with (spec := spec_of(records.example_of(arrays))).exact():
                    other._state = other._moved(spec)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"{self._name} cannot load this state: {error}."
            ) from error
        outputs = getattr(other, "_sklearn_output_config", {})
        vars(self).update(
            vars(other), _state=other._state, _sklearn_output_config=outputs
        )
        return self

    def __getstate__(self) -> dict[str, Any]:
        # Pickles hold the saved form, so that they outlive changes to private classes.
        saved = self._state and records.picklable(self._record())
        return vars(self) | {"_state": saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            older.pickled(state, self._defaults(), self._base()._defaults())
        )
        if self._state:
            header, arrays = self._state
            self._restore(*older.record(header, arrays))

    @classmethod
    def _base(cls) -> Any:
        """Loading runs no user's code, so a subclass is saved as the class it extends."""
        return next(each for each in cls.__mro__ if each.__module__ == "anypca")

    def _saved(self, record: Record) -> Record:
        """Add the options to a record of the fit, and convert its labels for a file."""
        params = {name: getattr(self, name) for name in self._base()._defaults()}
        params["feature_weight"] = self._options().feature_weight
        params["feature_axis"], params["stack_axis"] = self._axis, self._stack_axis
        outputs = getattr(self, "_sklearn_output_config", {})
        header = record[0] | {
            "format": files.FORMAT,
            "class": self._base().__name__,
            "params": records.plain_params(params),
            "output": outputs.get("transform"),
            "inverse_output": outputs.get("inverse_transform"),
        }
        if (own := labelled.of_values(self.feature_weight)) is not None:
            # The saved weights are in the order of the fit's labels, if it has any.
            labels = own if self._labels is None else self._labels
            header["weight_labels"] = saved_labels.to_text(labels)
        return saved_labels.for_file(header, record[1])

    @classmethod
    def _from_saved(cls, header: Header, arrays: Arrays) -> Self:
        """Undo `_saved`."""
        self = cls(**older.params(header["params"]))
        self._options()
        # JSON has no tuples.
        self.feature_axis, self.stack_axis = self._axis, self._stack_axis
        if text := header.get("weight_labels"):
            labels = saved_labels.from_text(text)
            self.feature_weight = labelled.with_labels(self.feature_weight, labels)
        if header.get("fitted", True):
            header = saved_labels.from_file(header, arrays)
            self._restore(*older.record(header, arrays))
        inverse = header.get("inverse_output")
        return self.set_output(transform=header["output"], inverse_transform=inverse)
