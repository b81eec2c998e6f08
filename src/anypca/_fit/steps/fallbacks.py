"""The safer plans that the pipeline falls back on."""

from dataclasses import replace

from ..._solvers import Problem
from .moments_pass import Measured, MomentsPass, safer_pass
from .plan import Plan, check_workspace, product_spec


def after_moments(plan: Plan, problem: Problem) -> Plan | None:
    """Return a plan that repeats the moments' pass if it lost digits, or else None."""
    rows, status = problem.rows, problem.pass_status
    if rows is None or status is None:
        return None
    safer = safer_pass(
        plan.moments_pass, rows, problem.moments, status, plan.output.bits
    )
    return None if safer is None else replace(plan, moments_pass=safer)


def more_precise(plan: Plan, measured: Measured) -> Plan | None:
    """Return the next more precise plan, or None if this one is the last."""
    if measured.rows is None:
        return None
    if plan.moments_pass.tensor_cores:
        return centred_products(plan)
    if plan.products is not plan.products.accumulation:
        return float64_products(plan, measured)
    if plan.solver == "krylov" and plan.shape.direct_fits(plan.products):
        return direct_solver(plan)
    return None


def centred_products(plan: Plan) -> Plan:
    return replace(plan, moments_pass=replace(plan.moments_pass, tensor_cores=False))


def float64_products(plan: Plan, measured: Measured) -> Plan:
    float64 = plan.products.accumulation
    moments_pass = MomentsPass(
        products=float64, covariance=plan.moments_pass.covariance
    )
    if plan.shape.chunked and measured.rows is not None:
        # The moments of chunks are float64 already, so only Krylov's passes change.
        measured = replace(measured, rows=measured.rows.replace(spec=float64))
        return replace(plan, moments_pass=moments_pass, measured=measured)
    return replace(plan, moments_pass=moments_pass)


def direct_solver(plan: Plan) -> Plan:
    """Form the covariance or the Gram matrix after all, where Krylov has not done."""
    solver = plan.shape.direct
    check_workspace(plan.products, solver, plan.shape)
    products, covariance = (
        product_spec(plan.products, solver),
        solver == "covariance_eigh",
    )
    moments_pass = MomentsPass(products=products, covariance=covariance)
    return replace(plan, solver=solver, moments_pass=moments_pass, measured=None)
