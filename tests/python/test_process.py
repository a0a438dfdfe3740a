"""Threads, signals, forks, logs and the interpreter's end."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import serigraph
from conftest import LOOP, RELU

PRELUDE = """
        import os, signal, sys, threading, time
        import numpy as np, serigraph
        session, x = serigraph.Session("loop.onnx"), np.eye(64, dtype=np.float32)
        endless, short = {"trips": 10**12, "x": x}, {"trips": 50, "x": x}
"""


def test_threads_share_a_session(digits, images):
    session = serigraph.Session(digits)
    expected = session.run(images)["logits"]
    with ThreadPoolExecutor(8) as pool:
        for rows, outputs in enumerate(
            pool.map(session.run, (images[:rows] for rows in range(1, 60))), 1
        ):
            np.testing.assert_allclose(outputs["logits"], expected[:rows], atol=1e-4)


def test_another_thread_runs_meanwhile_and_can_cancel():
    session, cancel = serigraph.Session(LOOP), serigraph.Cancel()
    x = np.eye(64, dtype=np.float32)
    threading.Timer(0.2, cancel.set).start()
    with pytest.raises(serigraph.CancelledError):
        session.run({"trips": 10**12, "x": x}, cancel=cancel)
    cancel.clear()
    assert (session.run({"trips": 0, "x": x}, cancel=cancel)["y"] == x).all()


def test_ctrl_c_stops_a_run_and_the_session_goes_on(child):
    code = """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for _ in range(2):
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            try:
                session.run(endless)
            except KeyboardInterrupt:
                print("stopped", session.run(short)["y"].shape)
    """
    assert child(PRELUDE + code).splitlines() == ["stopped (64, 64)"] * 2


def test_a_handler_that_raises_nothing_loses_no_run(child):
    code = """
        heard, cancel = [], serigraph.Cancel()
        signal.signal(signal.SIGINT, lambda *_: heard.append(time.monotonic()))
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        def cancel_later():
            while not heard:
                time.sleep(0.01)
            time.sleep(0.2)
            cancel.set()
        threading.Thread(target=cancel_later).start()
        try:
            session.run(endless, cancel=cancel)
        except serigraph.CancelledError:
            print(len(heard), cancel.is_set())
    """
    assert child(PRELUDE + code) == "1 True"


@pytest.mark.parametrize("options", ["", ", memory='32MiB'"])
def test_a_child_that_is_forked_beside_running_threads_works(child, options):
    code = f"""
        session, stop = serigraph.Session("loop.onnx"{options}), threading.Event()
        expected = session.run(short)["y"]
        def work():
            while not stop.is_set():
                session.run(short)
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads]
        for _ in range(20):
            if (pid := os.fork()) == 0:
                os._exit(int((session.run(short)["y"] != expected).any()))
            assert os.waitpid(pid, 0)[1] == 0
        stop.set()
        print("done")
    """
    assert child(PRELUDE + code) == "done"


def test_a_stream_is_refused_in_a_forked_child_and_goes_on_in_its_parent(child):
    code = """
        stream = session.stream([short] * 9)
        next(stream)
        if (pid := os.fork()) == 0:
            try:
                list(stream)
            except serigraph.Error:
                os._exit(0)
            os._exit(1)
        print(os.waitpid(pid, 0)[1], len(list(stream)))
    """
    assert child(PRELUDE + code) == "0 8"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_of_processes_takes_a_session(child, method):
    code = f"""
        import multiprocessing, numpy as np, serigraph
        if __name__ == "__main__":
            session = serigraph.Session("relu.onnx", threads=2)
            session.run([[1, 1]])
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                print([it["y"].tolist() for it in pool.map(session.run, [[[-1, 2]], [[3, -4]]])])
    """
    assert child(code) == "[[[0.0, 2.0]], [[3.0, 0.0]]]"


@pytest.mark.parametrize("attempt", range(3))
def test_the_interpreter_exits_beside_runs_and_streams(child, attempt):
    code = """
        def work():
            while True:
                session.run({"trips": 1, "x": x})
        for target in [work, work, lambda: session.run(endless)]:
            threading.Thread(target=target, daemon=True).start()
        def items():
            yield short
            threading.Event().wait()
        stream = session.stream(items())
        next(stream)
        print("end")
    """
    assert child(PRELUDE + code) == "end"


def test_a_panic_is_an_exception():
    with pytest.raises(serigraph.InternalError, match="on purpose"):
        serigraph._native.panic("on purpose")


def test_logs_go_to_logging(caplog, capfd):
    with caplog.at_level(logging.DEBUG, "serigraph"):
        serigraph.Session(RELU, engine_options={"100%s": "unknown"}).run([[1, 2]])
    warnings = [it.getMessage() for it in caplog.records if it.levelno == logging.WARNING]
    assert warnings == ["these engine flags have no effect: 100%s"]
    assert any(it.levelno == logging.DEBUG for it in caplog.records)
    assert capfd.readouterr() == ("", "")
