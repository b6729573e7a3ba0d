"""Ctrl-C and the end of the interpreter, away from the main thread."""

from support import run_forked


def test_ctrl_c_ends_a_run_on_any_thread_and_no_later_one():
    code = """
        import concurrent.futures, logging, signal
        from jax.sharding import PartitionSpec as P
        jax.config.update("jax_num_cpu_devices", 2)
        logging.disable()
        calls = []

        @jaxcb.buffer_callback
        def slow(x):
            calls.append(1)
            if len(calls) == 5:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
            return x

        def chain(step):
            return lambda x: jax.lax.fori_loop(0, 20, lambda _, y: step(y), x)

        def count_calls(program):
            calls.clear()
            running = pool.submit(lambda: jax.block_until_ready(program(jnp.ones((2, 20)))))
            try:
                while not running.done():
                    time.sleep(0.01)
            except KeyboardInterrupt:
                assert "cancelled by Ctrl-C" in str(running.exception())
            return len(calls)

        pool = concurrent.futures.ThreadPoolExecutor(1)
        with_collective = jax.pmap(chain(lambda y: y + jax.lax.psum(slow(y), "i")), "i")
        for program in (jax.jit(chain(slow)), jax.vmap(jax.vmap(slow)), with_collective):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            print(count_calls(program))
        signal.signal(signal.SIGINT, lambda *_: None)
        print(count_calls(jax.jit(chain(slow))))
    """
    assert run_forked(code, jax_platforms="cpu").split() == ["5", "5", "6", "20"]


def test_ctrl_c_stops_finite_differences():
    code = """
        import signal
        calls = []

        @jaxcb.buffer_callback(signature="(n)->()")
        def slow(x):
            calls.append(1)
            if len(calls) == 5:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.01)
            return x.sum()

        slow.def_finite_difference()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            try:
                jax.jit(jax.grad(slow))(jnp.ones(500)).block_until_ready()
            except Exception:
                time.sleep(1)
        except KeyboardInterrupt:
            time.sleep(0.1)
            print(len(calls))
    """
    assert run_forked(code, jax_platforms="cpu") == "5\n"


def test_a_forked_worker_that_clears_atexit_still_makes_calls():
    """`multiprocessing` does that from Python 3.13 on."""
    code = """
        import atexit
        atexit._clear()
        print(jaxcb.buffer_callback(lambda x: 2 * x)(2.0))
    """
    assert run_forked(code) == "4.0\n"
