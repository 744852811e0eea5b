"""Classifiers that know nothing of torch: NumPy functions, Keras models, estimators."""

import inspect
import io
import pickle
from annotationlib import Format
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from feint.core.errors import describe
from feint.core.files import fingerprint
from feint.models.preprocessing import from_shape


class OnArrays:
    """A function that is given NumPy arrays: always, or once it has rejected a tensor.

    The rejection is raised like any failure, so that the oracle counts the call and tries again.
    """

    def __init__(self, function: Callable[[Any], Any], numpy: bool | None) -> None:
        self.function = function
        self._arrays = bool(numpy) or _annotated_as_array(function)
        self._settled = self._arrays
        self._rejection = ""

    def __call__(self, inputs: Tensor) -> Any:
        try:
            output = self.function(inputs.cpu().contiguous().numpy() if self._arrays else inputs)
        except Exception as error:
            if not self._settled and self._arrays:
                self._arrays = False
                raise TypeError(
                    f"given a NumPy array, {describe(error)[:200]}; "
                    f"given a tensor, {self._rejection}"
                ) from error
            if not self._settled and isinstance(error, TypeError | AttributeError | AssertionError):
                self._arrays, self._rejection = True, describe(error)
            raise
        self._settled = True
        if isinstance(output, Tensor) or not hasattr(output, "__array__"):
            return output
        array = np.asarray(output)
        return array.tolist() if array.dtype.kind in "OU" else array.copy()


def signature(function: Callable[..., Any]) -> inspect.Signature:
    """Annotations may name what is imported only for a type checker."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _annotated_as_array(function: Callable[..., Any]) -> bool:
    try:
        first = next(iter(signature(function).parameters.values()))
    except StopIteration, TypeError, ValueError:
        return False
    return "ndarray" in str(first.annotation).lower() and "Tensor" not in str(first.annotation)


def predictor(model: Any) -> Any:
    """A callable as it is, and an estimator's most informative method."""
    methods = (getattr(model, name, None) for name in ("predict_proba", "predict"))
    return model if callable(model) else next(filter(None, methods), model)


def declared(function: Any) -> dict[str, Any]:
    """The fields of `Model` that a Keras model or a fitted estimator, or its method, gives."""
    owner = function.__self__ if inspect.ismethod(function) else function
    if _is_keras(owner):
        shape = getattr(owner, "input_shape", None) or (None,) * 4
        return from_shape(shape) | {"numpy": True, "identity": fingerprint(learned(owner))}
    if not hasattr(owner, "classes_") or owner is function:
        return {}
    names = [str(name) for name in owner.classes_]
    classes: list[str] | int | None = names
    if names == [str(index) for index in range(len(names))]:
        classes = len(names)
    elif function.__name__ == "predict" and not isinstance(owner.classes_[0], str):
        classes = None  # It answers with the labels themselves, which serve as the indices.
    return {
        "numpy": True,
        "layout": "flat" if hasattr(owner, "n_features_in_") else None,
        "classes": classes,
        "identity": fingerprint([function.__name__, *learned(owner)]),
    }


def _is_keras(model: Any) -> bool:
    return hasattr(type(model), "get_weights") and hasattr(type(model), "predict")


def learned(model: Any) -> list[bytes]:
    """What a Keras model or an estimator has learned. Nothing, for any other object."""
    if _is_keras(model):
        return [np.asarray(weight).tobytes() for weight in model.get_weights()]
    if not (hasattr(type(model), "predict") and hasattr(model, "classes_")):
        return []
    fitted = {key: value for key, value in vars(model).items() if key[-1] == "_" or key == "steps"}
    content = io.BytesIO()
    _Digester(content).dump(fitted)
    return [content.getvalue()]


class _Digester(pickle.Pickler):
    """Writes bytes to be hashed, never loaded. A pipeline's lambdas stand as their code."""

    def persistent_id(self, value: Any) -> Any:
        return value.__code__.co_code if inspect.isfunction(value) else None
