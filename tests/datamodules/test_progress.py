from datamodules.progress import counted


def test_slow_work_is_counted_with_the_time_left(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    seen = []
    for letter in counted("Reading", "abcde"):
        seen.append(letter)
        clock[0] += 6
    assert seen == list("abcde")
    assert capsys.readouterr().err == "Reading 2/5  0:00:18 left\nReading 4/5  0:00:06 left\n"
