from resilience.agents import parallel


def failing(_):
    raise KeyError("a prompt")


def test_a_workflows_run_says_what_did_not_finish(make_local_stack):
    stack = make_local_stack()
    partial = parallel({"good": str, "bad": failing}, stack=stack)("input").record
    failed = parallel({"bad": failing, "worse": failing}, stack=stack)("input").record
    assert (partial.status, partial.error) == ("success", "partial: bad")
    assert (failed.status, failed.error) == ("error", "error: bad, worse")
