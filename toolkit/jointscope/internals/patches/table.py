"""Every patch of torch and Triton, grouped by the feature that needs it.

A feature's sentence goes into `run.unchecked` if one of its targets is gone or has changed.
"""

from jointscope.internals.patches.patching import Feature, Target

_AOT = "torch._functorch._aot_autograd"
_TREES = "torch._inductor.cudagraph_trees"
_TRITON_OPS = "torch._higher_order_ops.triton_kernel_wrap"

_CHOOSE_CALLBACK = Target("torch._dynamo.eval_frame:_callback_from_stance", "callback")
_COMPILE_FRAME = Target(
    "torch._dynamo.convert_frame:_compile", "code, globals, locals, ..., one_graph, ..., compile_id, ..."
)
_CALL_BACKEND = Target(
    "torch._dynamo.output_graph:OutputGraph.call_user_compiler", "self, gm, example_inputs"
)
_COMPILE_GRAPH = Target("torch._inductor.compile_fx:_compile_fx_inner", "gm, example_inputs, ...")
_RUN_BACKWARD = Target("torch.autograd:_engine_run_backward", "t_outputs, args, kwargs")
_LAUNCH = Target("triton.runtime:JITFunction.run", "self, args, grid, warmup, kwargs")
_TIME_CONFIG = Target("triton.runtime:Autotuner._bench", "self, args, config, meta")
_GENERATE_TTIR = Target(f"{_TRITON_OPS}:generate_ttir", "kernel, kwargs, ...")
_AUTOGRAD_CACHES = [Target(f"torch._functorch.config:enable_{at}autograd_cache") for at in ("", "remote_")]

# Recording, under watch and capture alike.
CALLS = Feature(
    "Calls of compiled code were not counted, and code that was compiled earlier was not seen",
    _CHOOSE_CALLBACK,
    Target("torch._dynamo.eval_frame:_stance"),
    Target("torch._dynamo.eval_frame:DisableContext.callback"),
)
FRAMES = Feature(
    "Dynamo's graphs were not recorded, so the run has no regions", _COMPILE_FRAME, _CALL_BACKEND
)
CAUGHT_OUT_OF_MEMORY = Feature(
    "Out-of-memory errors that the program caught were not seen", Target("torch:OutOfMemoryError.__init__")
)
RANKS = Feature(
    "The rank in a process group that was made during the run was not recorded",
    Target("torch.distributed.distributed_c10d:_update_default_pg", "pg"),
)
RECOMPILES = Feature(
    "Recompiles were not explained",
    Target(
        "torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons",
        "cache_entry|cache_entries, frame, backend, ...",
    ),
)
OTHER_METHODS = Feature(
    "Methods that bypass a compiled module's forward were not seen",
    Target("torch._dynamo.eval_frame:OptimizedModule.__getattr__", "self, name"),
)
INLINED_COMPILES = Feature(
    "Results of js.compile that an outer compile inlined were not seen",
    Target("torch._dynamo.variables.builder:VariableBuilder._wrap", "self, value"),
)
GRAPH_BREAKS = Feature(
    "Graph breaks were not recorded",
    Target(
        "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break",
        "self, code_options, reason, exc",
    ),
)
FUNCTIONS = Feature(
    "Calls of autograd.Functions were not recorded",
    Target("torch._dynamo.variables.misc:AutogradFunctionVariable.call_apply", "self, tx, args, kwargs"),
    Target(
        "torch._dynamo.variables.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
        "self, tx, ctx, ...",
    ),
)
AOT_GRAPHS = Feature(
    "The joint, forward and backward graphs were not recorded",
    Target(f"{_AOT}.graph_compile:_aot_stage2a_partition", "fx_g, ..., aot_config, ..."),
    Target(f"{_AOT}.graph_compile:_aot_stage2b_inference_compile", "fw_module, ..., aot_config, ..."),
    Target("torch._inductor.compile_fx:_recursive_joint_graph_passes", "gm, ..."),
)
CACHE_MISSES = Feature(
    "Graphs that came from torch's disk caches were not recorded",
    Target(f"{_AOT}.autograd_cache:AOTAutogradCache._lookup", "key, ..."),
    Target("torch._inductor.codecache:FxGraphCache._lookup_graph", "key, ..."),
)
INDUCTOR_CODE = Feature(
    "Inductor's code was not read, so memory is estimated before fusion",
    _COMPILE_GRAPH,
    Target("torch._inductor.graph:GraphLowering.finalize", "self"),
)
INDUCTOR_KERNELS = Feature(
    "Nodes were not linked to Inductor's kernels",
    Target(
        "torch._inductor.codegen.triton:TritonScheduling.define_kernel", "self, src_code, node_schedule, ..."
    ),
    Target("torch._inductor.codegen.cpp:CppScheduling.define_kernel", "self, src_code, nodes, ..."),
    Target("torch._inductor.ir:ExternKernel.codegen_comment", "self, wrapper, kernel_name"),
    Target(
        "torch._inductor.fx_passes.post_grad:reinplace_inplaceable_ops", "fake_tensor_updater, graph, ..."
    ),
)
CUDAGRAPH_TREES = Feature(
    "Cudagraph trees were not recorded",
    Target(f"{_TREES}:CUDAGraphTreeManager.execute_node", "self, node, new_inputs"),
    Target(f"{_TREES}:CUDAGraphTreeManager.run_eager", "self, new_inputs, function_id"),
    Target(f"{_TREES}:CUDAGraphTreeManager.record_function", "self, new_inputs, function_id"),
    Target(f"{_TREES}:CUDAGraphTreeManager.dealloc_current_path_weakrefs", "self"),
    Target(f"{_TREES}:remove_unaligned_input_idxs", "inputs, static_input_idxs"),
    Target(f"{_TREES}:MarkStepBox.mark_step_counter"),
    Target("torch._inductor.cudagraph_utils:WrappedFunction.model"),
)
CUDAGRAPH_SKIPS = Feature(
    "What Inductor leaves out of CUDA graphs was not recorded",
    Target("torch._inductor.scheduler:Scheduler.should_partition", "self, node, ..."),
    Target(
        "torch._inductor.output_code:CompiledFxGraph.post_compile",
        "self, example_inputs, constants, graph_kwargs",
    ),
)
KERNEL_ACCESS = Feature(
    "What Triton kernels read and write was not recorded",
    Target(f"{_TRITON_OPS}:get_mutated_tensors", "kernel_idx, constant_args_idx, ..."),
    Target(f"{_TRITON_OPS}:ttir_to_functions", "ttir_module"),
    Target(f"{_TRITON_OPS}:log"),
    _GENERATE_TTIR,
)
BACKWARD_STREAMS = Feature(
    "The streams of backward were not explained, nor compared with eager's",
    Target(f"{_AOT}.graph_capture_wrappers:setup_stacktrace_preservation_hooks", "roots"),
    Target(f"{_AOT}.graph_capture:assign_backward_streams", "gm"),
)
LIFETIMES = Feature(
    "Your stream code was not checked for tensors that it frees too early",
    Target("torch._dynamo.output_graph:SubgraphTracer.create_node", "self, kind, ..."),
)
BACKWARD_CALLS = Feature("Partial backward calls were not checked", _RUN_BACKWARD)
UNPACKING = Feature(
    "What backward gets from saved-tensor hooks and compiled graphs was not checked",
    Target("torch.autograd.function:BackwardCFunction.saved_tensors"),
)
PACKING = Feature(
    "Saved-tensor hooks around compiled code were not checked",
    Target("torch.autograd.function:FunctionCtx.save_for_backward", "self, tensors"),
)
CHECKPOINTS = Feature(
    "Activation checkpoints in eager code were not recorded",
    Target("torch.utils.checkpoint:_checkpoint_hook.__init__", "self, frame"),
    Target("torch.utils.checkpoint:_recomputation_hook.__init__", "self, target_frame_ref, ..."),
    Target("torch.utils.checkpoint:_checkpoint_hook.__exit__", "self, args"),
    Target("torch.utils.checkpoint:_recomputation_hook.__exit__", "self, args"),
    Target("torch.utils.checkpoint:CheckpointFunction.forward", "ctx, run_function, ..."),
    Target("torch.utils.checkpoint:CheckpointFunction.backward", "ctx, args"),
    Target("torch.utils.checkpoint:GraphExecGroup.__enter__", "self"),
    _RUN_BACKWARD,
)
TRITON_ON_CPU = Feature(
    "Triton kernels could not run on CPU tensors",
    _LAUNCH,
    _TIME_CONFIG,
    _GENERATE_TTIR,
    _CALL_BACKEND,
    Target("triton.runtime:Autotuner.run", "self, args, kwargs"),
    Target("triton.runtime:Autotuner.cache"),
    Target("triton.runtime:Autotuner.cache_results"),
    Target("triton.runtime:JITFunction.__call__", "self, args, kwargs"),
    Target("triton.runtime.interpreter:_patch_lang_tensor", "tensor, scope"),
    Target("triton.runtime:driver._active"),
    Target("torch.utils._triton:has_triton"),
    Target("torch._dynamo.variables.builder:VariableBuilder._wrap", "self, value"),
    Target("torch._dynamo.output_graph:OutputGraph.compiler_fn"),
)

# profile=.
PROFILER = Feature(
    "The step was not profiled",
    Target("torch.autograd.profiler:_is_profiler_enabled"),
    Target("torch.autograd.profiler:_prepare_profiler"),
    Target("torch.autograd.profiler:_run_on_profiler_start", ""),
    Target("torch.profiler.python_tracer:_prefix_regex", ""),
)
STEPS = Feature(
    "Steps may have been cut wrongly, and shared graphs not told apart", _CHOOSE_CALLBACK, _RUN_BACKWARD
)
CUDA_GRAPHS = Feature(
    "The kernels of CUDA graphs were not given their modules and lines",
    Target("torch.cuda:CUDAGraph.capture_begin", "self, ..."),
    Target("torch.cuda:CUDAGraph.capture_end", "self"),
    Target("torch.cuda:CUDAGraph.replay", "self"),
)
ATTENTION_MASKS = Feature("Attention's masks were not looked at", Target("torch._ops:OpOverload._op"))

# capture, check and sweep.
PRIVATE_DYNAMO_CACHE = Feature(
    "The step shared Dynamo's cache with your own compiled code",
    _CHOOSE_CALLBACK,
    Target("torch._dynamo.guards:GuardManagerWrapper.id_matched_objs"),
)
PRIVATE_SHAPES = Feature(
    "The step shared Dynamo's record of dynamic shapes with your own compiled code",
    Target("torch._dynamo.pgo:_CODE_STATE"),
    Target("torch._dynamo.pgo:_INIT_CODE_STATE"),
)
PRIVATE_STEP_MARKS = Feature(
    "The step shared its cudagraph step marks with your own",
    Target(f"{_TREES}:MarkStepBox.mark_step_counter"),
)
CPU_STREAMS = Feature(
    "A backward that crosses CPU streams could not be compiled",
    Target(f"{_AOT}.graph_capture:sync_deallocations", "gm"),
    *_AUTOGRAD_CACHES,
)
EAGER_CONTROL_FLOW = Feature(
    "torch.cond and other control-flow ops could not be run eagerly",
    Target("torch._higher_order_ops.utils:setup_compilation_env", ""),
)
EAGER_RNG = Feature(
    "Inductor could not draw eager's random numbers", Target("torch._inductor.config:fallback_random")
)
INDUCTOR_PROBES = Feature(
    "The first op that differs could not be looked for in Inductor's code",
    Target("torch._inductor.compile_fx:_recursive_post_grad_passes", "gm, ..."),
    Target("torch._inductor.config:fx_graph_cache"),
    Target("torch._inductor.config:fx_graph_remote_cache"),
)
FUNCTION_PROBES = Feature(
    "The gradients of autograd.Functions were not probed",
    Target("torch.autograd.function:BackwardCFunction.__init__"),
)
HOOK_PROBES = Feature(
    "Tensor hooks were not checked for writes to their gradient",
    Target("torch:Tensor.register_hook", "self, hook"),
)
KERNEL_PROBES = Feature("A faulty Triton kernel could not be named", _LAUNCH)
KERNEL_TIMES = Feature("Triton kernels were not timed", _LAUNCH, _TIME_CONFIG)
PEAK_WITHOUT_COMPILER = Feature(
    "peak_bytes may include the compiler's own tensors", _COMPILE_FRAME, _COMPILE_GRAPH
)
PEAK_WITHOUT_AUTOTUNING = Feature(
    "peak_bytes may include autotuning's buffers",
    _TIME_CONFIG,
    Target("torch._inductor.runtime.triton_heuristics:CachingAutotuner.bench", "self, launcher, ..."),
)
META_INDUCTOR = Feature(
    "The estimate is wrong for code that Inductor compiles",
    _COMPILE_GRAPH,
    Target("torch._inductor.config:joint_graph_constant_folding"),
    Target("torch._inductor.lowering:unsupported_input_tensor", "t, ..."),
)
META_CHECKPOINTS = Feature(
    "On meta tensors, a compiled checkpoint could not recompute attention or dropout",
    Target("torch._prims.rng_prims:get_device", "args, kwargs"),
)
META_OPTIMIZERS = Feature(
    "On meta tensors, optimizers could not use their fused or foreach kernels",
    Target("torch.optim.optimizer:_get_fused_kernels_supported_devices", ""),
    Target("torch.optim.optimizer:_get_foreach_kernels_supported_devices", ""),
)
META_AUTOCAST = Feature(
    "The estimate may ignore autocast",
    Target("torch.amp.autocast_mode:autocast.__init__", "self, device_type, ..."),
    Target("torch.cuda.amp.common:amp_definitely_not_available", ""),
    Target("torch.cuda:is_bf16_supported"),
)
BUDGETS = Feature("The budgets had no effect", Target("torch._functorch.config:activation_memory_budget"))

# js.compile and js.graphed.
CUSTOM_PASSES = Feature(
    "js.compile ignored partition=, saved=, streams= and peak=, and did what torch.compile does",
    Target("torch._functorch.config:joint_custom_pass"),
    Target("torch._functorch.config:cse"),
    Target("torch._inductor.config:custom_partitioner_fn"),
    *_AUTOGRAD_CACHES,
)
PLAN_SETTINGS = Feature(
    "Inductor could not be held to the memory plan, so the step may go over peak=",
    Target("torch._functorch.config:force_non_lazy_backward_lowering"),
    Target("torch._inductor.config:allow_buffer_reuse"),
    Target("torch._inductor.config:score_fusion_memory_threshold"),
    Target("torch._inductor.fx_passes.post_grad:should_prefer_unfused_addmm", "match"),
    Target("torch._inductor.choices:InductorChoices.can_fuse_vertical", "scheduler, node1, node2, ..."),
    Target("torch._inductor.choices:InductorChoices.can_fuse_horizontal", "scheduler, node1, node2, ..."),
)
MATMUL_PADDING = Feature(
    "A head whose rows Inductor pads cannot be chunked",
    Target("torch._inductor.fx_passes.pad_mm:should_pad", "match, mat1, mat2, ..."),
    Target("torch._inductor.fx_passes.pad_mm:get_padded_length", "x, alignment_size"),
)
STREAMS_IN_TREES = Feature(
    "Cudagraph trees could not record streams=",
    Target("torch._inductor.compile_fx:cudagraphify", "model, ..."),
    Target("torch._inductor.config:graph_partition"),
)
COPY_ORDER = Feature(
    "Offloading may not overlap other work", Target("torch._inductor.config:reorder_for_peak_memory")
)
HOOK_CONSTANTS = Feature(
    "A saved-tensor hook that reads another tensor could not be traced",
    Target("torch._subclasses.fake_tensor:FakeTensorMode.allow_non_fake_inputs"),
)
HIDDEN_GENERATORS = Feature(
    "js.graphed cannot record a compiled checkpoint that draws random numbers",
    Target("torch._ops:HigherOrderOperator.__call__"),
)
CAPTURE_GUARDS = Feature(
    "js.graphed could not keep a synchronisation or a compile out of its CUDA graph",
    Target("torch._C:_cuda_synchronize"),
    Target("torch._C:_accelerator_synchronizeDevice"),
    _COMPILE_FRAME,
)
