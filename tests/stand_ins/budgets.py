"""The work whose launches, host reads, traffic and memory are counted, and its budgets."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch
from real_spectra import like_real

from anypca import PCA, IncrementalPCA, pca
from anypca._backends import HOST
from anypca._core.affine import Affine
from anypca._core.centring import Centring
from anypca._data import matrix_of
from anypca._fit import plan
from anypca._moments.ladder import ladder
from anypca._moments.passes import Pass, run_pass
from anypca._options import Options

from .counting import counting


def _until_the_host(spec):
    """Without float64 the sums go to the host once the loop is over; meta's cannot."""
    return suppress(*[NotImplementedError] * (spec.factorization is HOST))


def moments_pass(n, d, kind, *, uncentred=False):
    """Count on a meta tensor, which has no values, so that any host read would raise."""
    x = torch.empty(n, d, dtype=getattr(torch, kind), device="meta")
    with counting() as counts:
        data = matrix_of(x, None, fitting=True)
        kernels = ladder(data, covariance=True, uncentred=uncentred)
        with _until_the_host(data.spec):
            run_pass(data, Pass(kernels=kernels, covariance=True))
    return counts, x


def planned_pass(name, k, n=2_000_000, d=1_024):
    """Plan for n rows of a real spectrum, and count that plan's pass on a meta tensor."""
    rows = torch.from_numpy(like_real(name, 10_000, d=d))
    data = matrix_of(rows.expand(n // len(rows), -1, -1), -1, fitting=True)
    x = torch.empty(n, d, device="meta")
    options = Options(n_components=k, center=True, standardize=False, ddof=1)
    with counting() as counts:
        how = plan.make_plan(data, options, data.spec).how
        data = matrix_of(x, None, fitting=True)
        kernel = replace(
            how.kernel, products=data.spec.with_bits(how.kernel.products.bits)
        )
        if by := getattr(kernel, "deflation", None):
            moved = {name: v.to("meta") for name, v in vars(by).items()}
            kernel = replace(kernel, deflation=replace(by, **moved))
        run_pass(data, Pass(kernels=(kernel,), covariance=True))
    return counts, x


def gram_pass(n, d):
    x = torch.empty(n, d, device="meta")
    data = matrix_of(x, None, fitting=True)
    spec = ladder(data, covariance=False)[0].products
    data = data.replace(spec=spec, centring=Centring(shift=spec.zeros(d)))
    with counting() as counts, _until_the_host(spec):
        data.gram(transposed=True)
    return counts, x


def projection_pass(n, d, k, kind):
    x = torch.empty(n, d, dtype=getattr(torch, kind), device="meta")
    data = matrix_of(x, None, fitting=False)
    zeros = data.spec.zeros
    step = Affine(shift=zeros(d), matrix=zeros(d, k), bias=zeros(k))
    with counting() as counts:
        scores = data.project([step])
    return counts, x, scores


def rows(*shape, mean=0.0):
    deviations = np.arange(1, shape[-1] + 1) ** -0.5
    x = np.random.default_rng(0).standard_normal(shape) * deviations + mean
    return torch.from_numpy(x).float()


def fit(k=64, **options):
    x = rows(5000, 768, mean=1.0)
    with counting() as counts:
        PCA(k, **options).fit(x)
    return counts, x


def transform(mean, k=64, kind="float32"):
    x = rows(2048, 768, mean=mean).to(getattr(torch, kind))
    fitted = PCA(k, whiten=True, whiten_eps=1e-9).fit(x)
    fitted.transform(x)  # the first call moves the fit to the device
    with counting() as counts:
        fitted.transform(x)
    return counts, x


def partial_fit(kind="float32"):
    x = rows(256, 768).to(getattr(torch, kind))
    stream = IncrementalPCA(64).partial_fit(x)
    with counting() as counts:
        stream.partial_fit(x)
    return counts, x


def stack(k=3):
    x = rows(64, 196, 384)
    with counting() as counts:
        result = pca(x, k)
    return counts, x, result
