"""What users write, for mypy and pyright to check in the `types` session."""

from typing import Any, assert_type

import numpy as np
import torch

import anypca
from anypca import PCA, IncrementalPCA, Projection, pca


def a_tensor_in_gives_a_tensor_out(x: torch.Tensor) -> None:
    fitted = PCA(2, whiten="zca", svd_solver="gram").fit(x)
    assert_type(fitted.transform(x), torch.Tensor)
    assert_type(fitted.fit_transform(x), torch.Tensor)
    assert_type(fitted.inverse_transform(x), torch.Tensor)
    assert_type(fitted.residual(x), torch.Tensor)
    assert_type(fitted.score_samples(x), torch.Tensor)
    assert_type(pca(x, 2).scores, torch.Tensor)
    assert_type(Projection.from_data(x, 2).transform(x), torch.Tensor)
    assert_type(anypca.torch.PCALayer.from_pca(fitted).residual(x), torch.Tensor)


def integers_do_not_come_out_as_integers(
    x: np.ndarray[Any, np.dtype[np.int64]],
) -> None:
    scores: np.ndarray[Any, np.dtype[np.float64]] = PCA("mle").fit_transform(x)
    PCA(0.9).fit_transform(scores.tolist())


def a_loaded_stream_resumes(x: torch.Tensor) -> IncrementalPCA:
    anypca.load("stream.safetensors").partial_fit(x)
    stream: IncrementalPCA = anypca.load("stream.safetensors")
    return stream.partial_fit(x)


def a_misspelt_option_is_an_error() -> None:
    # Both checkers report a comment here that has no error to ignore.
    PCA(svd_solver="grahm")  # type: ignore[arg-type]
    PCA(whiten="cza")  # type: ignore[arg-type]
    PCA("lme")  # type: ignore[arg-type]
    PCA().set_output(transform="panda")  # type: ignore[arg-type]
