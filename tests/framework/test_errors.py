from framework.backend import engine_error


def test_one_cause_for_many_requests_keeps_one_traceback():
    try:
        raise RuntimeError("dead")
    except RuntimeError as cause:
        errors = [engine_error("it failed", cause) for _ in range(20)]
    (note,) = errors[-1].__cause__.__notes__
    assert note.count("Traceback") == 1 and str(errors[-1]) == "it failed: RuntimeError: dead"
