"""XLA's real CUDA compiler, with no device. It runs in a subprocess, since it can abort."""

import pytest

from support import run_script

pytest.importorskip("jax_cuda13_plugin")

PRELUDE = '''
    import re
    from jax.experimental import topologies
    from jax.interpreters import mlir
    from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

    # A client that only compiles cannot keep objects alive for an executable, and need not.
    mlir.ModuleContext.add_host_callback = lambda self, plan: None

    # The limits of an H100.
    config = """
        platform_name: "CUDA"
        gpu_device_info {
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
          shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
          shared_memory_per_core: 233472 core_count: 132 fpus_per_core: 128
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          memory_bandwidth: 3352320000000 l2_cache_size: 52428800 clock_rate_ghz: 1.98
          device_memory_size: 84929347584
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
          cuda_compute_capability { major: 9 }
        }
    """
    devices = topologies.get_topology_desc(
        platform="cuda", topology="1x1x2", target_config=config
    ).devices

    def compiled(function, shape, count=1, **options):
        sharding = NamedSharding(Mesh(devices[:count], "i"), P("i"))
        argument = jax.ShapeDtypeStruct(shape, "f4", sharding=sharding)
        return jax.jit(function, **options).lower(argument).compile()
'''


def compile_for_cuda(code):
    return run_script(PRELUDE + code, JAX_PLATFORMS="cpu")


def test_the_handler_is_registered_and_nothing_is_copied():
    compile_for_cuda("""
    negate = jaxcb.buffer_callback(lambda x, out: None)
    negate.def_transpose(negate)
    step = jaxcb.buffer_callback(lambda u: None, inplace="u")
    loop = lambda u: jax.lax.scan(lambda u, _: (step(u), None), u, length=5)[0]
    size = 4 * 2**20
    for function, options, aliased in [
        (negate, {}, 0),
        (jax.vmap(negate), {}, 0),
        (lambda x: jax.vjp(negate, x)[1](x), {}, 0),
        (step, {"donate_argnums": 0}, size),
        (loop, {"donate_argnums": 0}, size),
    ]:
        program = compiled(function, (1024, 1024), **options)
        text, memory = program.as_text(), program.memory_analysis()
        assert text.count('custom_call_target="jaxcb_cuda"') == 1, text
        assert not any("copy(" in line and "1024" in line for line in text.splitlines()), text
        assert memory.alias_size_in_bytes == aliased and memory.temp_size_in_bytes < 4096, memory

    # The compiler does look handlers up, so the above shows that ours is registered.
    try:
        compiled(lambda x: jax.ffi.ffi_call("unregistered", x)(x), (4,))
    except jax.errors.JaxRuntimeError as error:
        assert "unregistered" in str(error)
    else:
        sys.exit("An unregistered target compiled.")
    """)


def test_two_devices_keep_the_batch_partitioned():
    compile_for_cuda("""
    f = jaxcb.buffer_callback(lambda x, out: None, signature="(m,n)->(m,n)", order="F")
    text = compiled(f, (8, 3, 5), count=2).as_text()
    (call,) = [line for line in text.splitlines() if 'target="jaxcb_cuda"' in line]
    assert "= f32[4,3,5]{1,2,0} custom-call" in call and "all-gather" not in text, text
    """)


def test_effects_compile_on_one_device_and_on_two():
    compile_for_cuda("""
    for count in (1, 2):
        for option in ("has_side_effect", "ordered"):
            log = jaxcb.buffer_callback(lambda x: None, (), **{option: True})
            text = compiled(lambda x: (log(x), log(x), x)[2], (8,), count).as_text()
            assert text.count('target="jaxcb_cuda"') == 2, text
    """)


@pytest.mark.parametrize("arrays", ["auto", "numpy"])
def test_a_call_is_not_fused_with_slices(arrays):
    compile_for_cuda(f"""
    # JAX's host callback needs a backend that exists, and a place in the list of callbacks.
    mlir.ModuleContext.get_backend = lambda self, optional=False: jax.devices()[0].client

    emit = mlir.emit_python_callback

    def emit_unlisted(ctx, *args, **kwargs):
        ctx.module_context.host_callbacks.append(None)
        emitted = emit(ctx, *args, **kwargs)
        ctx.module_context.host_callbacks.pop()
        return emitted

    mlir.emit_python_callback = emit_unlisted

    def declare(function, **options):
        return jaxcb.buffer_callback(function, arrays={arrays!r}, **options)

    def calls_in(function, **options):
        text = compiled(function, (4, 1024), **options).as_text()
        pattern = r'target="(jaxcb_cuda|xla_ffi_(partitioned_)?python_gpu_callback)"'
        calls = [line for line in text.splitlines() if re.search(pattern, line)]
        fusions = re.findall(r"^%\\S*(?:fus|dynamic.slice)\\S* \\(.*?^}}", text, re.M | re.S)
        assert calls and not any(call in fusion for call in calls for fusion in fusions), text
        return calls

    f = declare(lambda x, out: None)
    replace = lambda i, v: v.at[i].set(f(v[i]))
    calls_in(lambda v: replace(1, v), donate_argnums=0)
    calls_in(lambda v: jax.lax.fori_loop(0, 4, replace, v), donate_argnums=0)
    for option in ("has_side_effect", "ordered"):
        effect = declare(lambda x, out: None, **{{option: True}})
        assert len(calls_in(lambda x: effect(x[1]))) == 1
        assert len(calls_in(lambda x: jax.lax.map(effect, x))) == 1
    step = declare(lambda u: None, inplace="u")
    (call,) = calls_in(lambda x: jax.lax.map(step, x))
    assert {arrays == "numpy"} or "output_to_operand_aliasing" in call, call
    """)


def test_equal_calls_are_merged_and_unused_ones_dropped():
    compile_for_cuda("""
    f = jaxcb.buffer_callback(lambda x, out: None)
    text = compiled(lambda x: (f(x) * f(x), f(2 * x))[0], (1024,)).as_text()
    assert text.count('target="jaxcb_cuda"') == 1, text
    """)


def test_the_extension_links_no_cuda():
    code = """
        import subprocess
        print(subprocess.run(["ldd", jaxcb._core.__file__], capture_output=True).stdout.decode())
    """
    libraries = [line.split()[0] for line in run_script(code).strip().splitlines()]
    assert "libc.so.6" in libraries
    assert not [name for name in libraries if name.startswith(("libcu", "libnv"))]


def test_a_call_that_is_offloaded_to_the_host_is_refused():
    compile_for_cuda("""
    import inspect
    from jax.experimental.compute_on import compute_on
    f = jaxcb.buffer_callback(lambda x, out: None)

    if "out_memory_spaces" in inspect.signature(compute_on).parameters:
        space = jax.memory.Space.Device
        inside = compute_on(f, compute_type="device_host", out_memory_spaces=space)
    else:
        inside = compute_on("device_host")(jax.jit(f))

    for program in (inside, lambda x: f(x) + inside(x)):
        try:
            compiled(program, (4,))
        except NotImplementedError as error:
            assert "Move it out" in str(error)
        else:
            raise AssertionError(program)
    """)
