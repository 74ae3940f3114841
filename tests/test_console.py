from types import SimpleNamespace

from dformerpp import console


def test_an_estimate_leaves_out_what_happens_once(monkeypatch, said):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(console, "time", SimpleNamespace(monotonic=lambda: clock.now))
    with console.progress("Training", 612) as advance:
        for seconds in 20, 4, *[0.5] * 10:
            clock.now += seconds
            advance()
    assert "Training will take about 5 min" in said()
