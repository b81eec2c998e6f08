"""Note which passes and solves a fit makes."""

from dataclasses import dataclass, field

from anypca._fit import pipeline
from anypca._moments import kernels
from anypca._solvers import matrix


@dataclass
class Steps:
    names: list = field(default_factory=list)
    solutions: list = field(default_factory=list)
    searches: list = field(default_factory=list)  # on a formed matrix

    def clear(self):
        for each in vars(self).values():
            each.clear()


def record_steps(monkeypatch):
    """Return a record that every later fit adds to."""
    steps = Steps()

    def watch(module, name, note):
        real = getattr(module, name)

        def noting(*arguments):
            result = real(*arguments)
            note(result, *arguments)
            return result

        monkeypatch.setattr(module, name, noting)

    def note_pass(measured, data, plan):
        if not isinstance(plan.how.kernel, kernels.Bytes):  # it is watched itself
            steps.names.append(plan.how.kernel.name)

    def note_solution(name):
        def note(solution, *_):
            if solution:
                steps.names.append(name)
                steps.solutions.append(solution)

        return note

    watch(pipeline, "measure", note_pass)
    watch(kernels.Bytes, "sums", lambda *_: steps.names.append("bytes"))
    watch(pipeline, "solve", note_solution("solve"))
    watch(kernels.Bounded, "sums", lambda *_: steps.names.append("bounded"))
    watch(pipeline, "resolve_rank", note_solution("rank"))
    watch(pipeline, "resolve_tail", note_solution("tail"))
    watch(pipeline, "refine", note_solution("refine"))
    watch(matrix, "lanczos", lambda _, search: steps.searches.append(search.spec.bits))
    watch(matrix, "eigenpairs", lambda *_: steps.searches.append("eigh"))
    return steps
