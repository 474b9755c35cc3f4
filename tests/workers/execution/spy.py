from vattn.workers.execution.graphs import Graphs


def spy_on_graphs(monkeypatch):
    """A list that gets each later graph run's shape, and its attention inputs for each cache spec."""
    steps, run = [], Graphs.run

    def spy(graphs, shape, inputs, *more):
        steps.append((shape, inputs.attention.groups))
        return run(graphs, shape, inputs, *more)

    monkeypatch.setattr(Graphs, "run", spy)
    return steps
