"""The least that an array in a file can do, with a count of what is read."""


class Sliced:
    chunks = None

    def __init__(self, x, rows):
        self.x, self.shape, self.dtype = x, x.shape, x.dtype
        self.chunks, self.reads = (rows, *x.shape[1:]), []

    def __getitem__(self, span):
        self.reads.append(span)
        return self.x[span].copy()

    @property
    def passes(self):
        return sum(span.stop - span.start for span in self.reads) / len(self.x)
