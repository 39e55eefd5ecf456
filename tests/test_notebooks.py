"""A run in a real kernel, whose cells fail and are run again."""

import pytest

from tests import harness, processes

pytestmark = pytest.mark.xdist_group("kernel")


@pytest.fixture(scope="module")
def kernel():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=processes.ENV)
    yield client
    client.stop_channels()
    manager.shutdown_kernel()


@pytest.fixture
def cell(kernel, tmp_path):
    """Runs code as a client does, and returns the name of its error, if it raised one."""

    def cell(code, cell_id=None):
        content = {"code": code, "silent": False, "stop_on_error": False}
        metadata = {"cellId": cell_id} if cell_id else {}
        kernel.shell_channel.send(
            request := kernel.session.msg("execute_request", content, metadata=metadata)
        )
        while (reply := kernel.get_shell_msg(timeout=120))["parent_header"] != request["header"]:
            pass
        return reply["content"].get("ename")

    flags = ["--device", "cpu", "--out", str(tmp_path)]
    assert not cell(f"import everyrank\nrun = everyrank.start('test', argv={flags})")
    return cell


def verdicts(out):
    return [check["passed"] for check in harness.record(out)["checks"]]


def test_a_cell_that_is_mended_and_run_again_replaces_its_verdict(cell, tmp_path):
    cell("run.check('sum', 3, equals=2)", "a")
    assert cell("run.finish()") == "CheckFailed"
    cell("run.check('sum', 2, equals=2)", "a")
    assert not cell("run.finish()")
    assert (harness.record(tmp_path)["status"], verdicts(tmp_path)) == ("passed", [True])
    cell("run.check('sum', 4, equals=2)", "a")
    assert cell("run.finish()") == "CheckFailed"


def test_with_no_cell_ids_the_same_code_is_the_same_cell(cell, tmp_path):
    for total in (3, 2):
        cell(f"total = {total}")
        cell("run.check('sum', total, equals=2)")
    assert verdicts(tmp_path) == [True]


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)])
def test_another_cells_check_of_the_same_name_hides_no_failure(ids, cell, tmp_path):
    cell("run.check('sum', 3, equals=2)", ids[0])
    cell("run.check('sum', 2, equals=2)", ids[1])
    assert cell("run.finish()") == "CheckFailed"
    assert verdicts(tmp_path) == [False, True]


def test_each_check_in_a_loop_replaces_only_its_own_verdict(cell, tmp_path):
    for totals, expected in [
        ([3, 2, 3], [False, True, False]),
        ([2], [True, True, False]),  # as when the cell is interrupted
        ([2, 3, 2], [True, False, True]),
    ]:
        cell(f"for total in {totals}: run.check('sum', total, equals=2)", "a")
        assert verdicts(tmp_path) == expected


def test_a_ranks_error_goes_into_the_record_until_its_cell_is_mended(cell, tmp_path):
    assert cell("run.launch(lambda: 1 / 0)", "a") == "RankFailure"
    cell("a_typo")
    record = harness.record(tmp_path)
    assert record["status"] == "failed" and "ZeroDivisionError" in record["error"]
    assert not cell("run.check('ranks', len(run.launch(int)), equals=2)\nrun.finish()", "a")
    assert cell("a_typo") == "NameError"
    record = harness.record(tmp_path)
    assert (record["status"], record["error"]) == ("passed", None)


def test_an_abandoned_run_does_not_write_over_the_next_one(cell, tmp_path):
    cell("run.check('old', 1, equals=1)")
    cell("run = everyrank.start(run.program, argv=['--device', 'cpu', '--out', str(run.out)])")
    cell("run.check('new', 1, equals=1)\nrun.finish()")
    cell("a_typo")
    record = harness.record(tmp_path)
    assert ([check["name"] for check in record["checks"]], record["status"]) == (["new"], "passed")
