// A CUDA device for a CPU build of torch. Its memory is the host's and its kernels are the CPU's.
// It is strict about placement, has a memory cap and a generator of its own, and counts bytes, kernels and waits.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <atomic>
#include <mutex>
#include <set>

namespace {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

int number_in(const char* variable, int otherwise) {
  const char* value = std::getenv(variable);
  return value ? std::atoi(value) : otherwise;
}

// A node may have several cards, but a process can use only that of its own rank.
const c10::DeviceIndex DEVICE_COUNT = number_in("SIMULATED_CUDA_DEVICES", 1);
const c10::Device DEVICE(c10::DeviceType::CUDA, number_in("LOCAL_RANK", 0) % DEVICE_COUNT);
const c10::DispatchKeySet KEYS(c10::DispatchKey::CUDA);

// Memory

std::atomic<int64_t> live_bytes{0}, peak_bytes{0}, cap_bytes{INT64_MAX};

struct Allocator : at::Allocator {
  // Blocks are rounded as CUDA's allocator rounds them. The header holds the size and keeps the data aligned.
  static constexpr int64_t ROUNDING = 512, HEADER = 64;

  static void release(void* block) {
    live_bytes -= *static_cast<int64_t*>(block);
    std::free(block);
  }

  at::DataPtr allocate(size_t asked) override {
    const int64_t size = (asked + ROUNDING - 1) / ROUNDING * ROUNDING;
    TORCH_CHECK_WITH(OutOfMemoryError, size == 0 || live_bytes + size <= cap_bytes,
                     "CUDA out of memory. Tried to allocate ", size, " bytes. The simulated card allows ",
                     cap_bytes.load(), ", of which ", live_bytes.load(), " are in use.");
    auto* block = static_cast<char*>(std::aligned_alloc(HEADER, HEADER + size));
    TORCH_CHECK(block, "The host has no memory left for the simulated card.");
    *reinterpret_cast<int64_t*>(block) = size;
    peak_bytes = std::max(peak_bytes.load(), live_bytes += size);
    return {block + HEADER, block, &release, DEVICE};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} allocator;

// Ordinary memory, of which it keeps a list.
struct PinnedAllocator : at::Allocator {
  static inline std::mutex lock;
  static inline auto& blocks = *new std::set<const void*>;

  static bool owns(const void* block) {
    std::lock_guard guard(lock);
    return blocks.contains(block);
  }

  static void release(void* block) {
    std::lock_guard guard(lock);
    blocks.erase(block);
    c10::free_cpu(block);
  }

  at::DataPtr allocate(size_t size) override {
    std::lock_guard guard(lock);
    void* block = c10::alloc_cpu(std::max<size_t>(size, 1));
    blocks.insert(block);
    return {block, block, &release, at::kCPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
} pinned_allocator;

// The same memory, as a tensor that the CPU's kernels take.
Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), [tensor](void*) {},
                       tensor.options().device(at::kCPU));
}

void check_is_own(optional<at::Device> device) {
  TORCH_CHECK(!device || !device->has_index() || *device == DEVICE, "The rank of ", DEVICE, " used ", *device);
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>, optional<at::Device> device,
             optional<bool>, optional<at::MemoryFormat> format) {
  check_is_own(device);
  return at::detail::empty_generic(size, &allocator, KEYS, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype, optional<at::Layout>,
                     optional<at::Device> device, optional<bool>) {
  check_is_own(device);
  return at::detail::empty_strided_generic(size, stride, &allocator, KEYS, c10::dtype_or_default(dtype));
}

void resize_storage(c10::StorageImpl& storage, size_t size) {
  at::DataPtr data = allocator.allocate(size);
  if (const size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(size);
}

const Tensor& resize_tensor(const Tensor& tensor, IntArrayRef size, optional<at::MemoryFormat>) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  const size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.element_size();
  if (needed > tensor.storage().nbytes()) resize_storage(*tensor.storage().unsafeGetStorageImpl(), needed);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* target = tensor.unsafeGetTensorImpl();
  target->set_storage_keep_dtype(std::move(storage));
  target->set_storage_offset(offset);
  stride.empty() ? target->set_sizes_contiguous(size) : target->set_sizes_and_strides(size, stride);
  return tensor;
}

// Waits: the places at which the host would stand still until a real device had caught up.

enum SyncDebugMode { IGNORE, WARN, RAISE };
std::atomic<int64_t> sync_debug_mode{IGNORE}, kernels{0};

// The copies that a simulated kernel makes are not the program's.
thread_local int kernel_depth = 0;
struct InsideKernel {
  InsideKernel() { kernel_depth++; }
  ~InsideKernel() { kernel_depth--; }
};

void wait_for_device() {
  if (kernel_depth) return;
  const char* message = "called a synchronizing CUDA operation";
  TORCH_CHECK(sync_debug_mode != RAISE, message);
  if (sync_debug_mode == WARN) TORCH_WARN(message);
}

Tensor copy_from(const Tensor& from, const Tensor& to, bool non_blocking) {
  // What a collective returns is the device's own memory, seen from the host.
  if (to.numel() == 0 || (from.is_cuda() != to.is_cuda() && from.data_ptr() == to.data_ptr())) return to;
  if (from.is_cuda() != to.is_cuda() && !non_blocking) wait_for_device();
  // A cast is such a copy.
  if (from.is_cuda() && to.is_cuda() && !kernel_depth) kernels++;
  on_host(to).copy_(on_host(from));
  return to;
}

Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  copy_from(from, to, non_blocking);
  return to;
}

Tensor copy_from_and_resize(const Tensor& from, const Tensor& to) {
  return copy_from(from, resize_tensor(to, from.sizes(), std::nullopt), false);
}

at::Scalar item(const Tensor& tensor) {
  wait_for_device();
  return on_host(tensor).item();
}

// Whether the host needs a value from the device, such as the size of the result, or has to send its indices there.
bool has_to_wait(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  // Its shape function has looked at the indices already.
  if (name == "aten::index") return false;
  if (name == "aten::_index_put_impl_") {
    // One value put under a mask is a masked fill.
    const bool is_fill = arguments[2].toTensor().is_cpu();
    for (const c10::IValue& index : arguments[1].toListRef()) {
      if (!index.isTensor() || !index.toTensor().defined()) continue;
      if (index.toTensor().is_cpu() || (index.toTensor().scalar_type() == at::kBool && !is_fill)) return true;
    }
    return false;
  }
  if (name == "aten::repeat_interleave") return arguments.back().isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

// Random numbers

at::Generator& device_generator() {
  static at::Generator generator = at::detail::createCPUGenerator();
  return generator;
}

// The CPU's kernels draw from the CPU's generator, so it takes the device's state for as long as one runs.
struct DrawingOnDevice {
  DrawingOnDevice() { exchange(); }
  ~DrawingOnDevice() { exchange(); }

  static void exchange() {
    at::Generator host = at::detail::getDefaultCPUGenerator();
    const Tensor state = host.get_state();
    host.set_state(device_generator().get_state());
    device_generator().set_state(state);
  }
};

// Kernels

void check_placement(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  const auto check = [&](const Tensor& tensor) {
    TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0,
                "Expected all tensors to be on the same device, but ", name, " found ", DEVICE, " and cpu");
  };
  for (const c10::IValue& argument : arguments) {
    TORCH_CHECK(!argument.isGenerator(), "Expected a 'cuda' device type for generator, but ", name, " found 'cpu'");
    if (argument.isTensor()) check(argument.toTensor());
    if (argument.isTensorList()) {
      for (const Tensor& tensor : argument.toTensorList()) check(tensor);
    }
  }
}

void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(stack, op.schema().arguments().size());
  check_placement(op, arguments);
  if (has_to_wait(op, arguments)) wait_for_device();
  kernels++;
  InsideKernel inside;
  optional<DrawingOnDevice> drawing;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) drawing.emplace();
  at::native::cpu_fallback(op, stack);
}

// Fused, as on a GPU. torch would choose the version that stores every score.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const optional<Tensor>& mask,
                 double dropout, bool is_causal, optional<double> scale, bool is_grouped) {
  optional<Tensor> bias = mask;
  if (mask && mask->scalar_type() == at::kBool) {
    bias = at::zeros_like(*mask, query.options()).masked_fill_(mask->logical_not(), -INFINITY);
  }
  if (dropout > 0 || query.dim() != 4 || query.size(-1) != value.size(-1) || (bias && bias->requires_grad())) {
    return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, bias, dropout, is_causal,
                                                              std::nullopt, scale, is_grouped));
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, 0, is_causal, bias, scale));
}

// Fused, as on a GPU: one kernel that computes in fp32, and keeps only the factor of each row.
std::tuple<Tensor, Tensor> rms_norm(const Tensor& input, IntArrayRef shape, const optional<Tensor>& weight,
                                    optional<double> eps) {
  TORCH_CHECK(shape.size() == 1 && weight && weight->dtype() == input.dtype() && eps, "This RMSNorm is not simulated.");
  kernels++;
  InsideKernel inside;
  const Tensor values = on_host(input).to(at::kFloat), factors = (values.square().mean(-1, true) + *eps).rsqrt();
  return {(values * factors * on_host(*weight)).to(input.options()), factors.to(DEVICE)};
}

std::tuple<Tensor, Tensor> rms_norm_backward(const Tensor& gradient, const Tensor& input, IntArrayRef shape,
                                             const Tensor& factors, const optional<Tensor>& weight,
                                             std::array<bool, 2> is_needed) {
  kernels += is_needed[0] + is_needed[1];
  InsideKernel inside;
  const Tensor incoming = on_host(gradient).to(at::kFloat), normed = on_host(input) * on_host(factors);
  const Tensor weighted = incoming * on_host(*weight);
  const Tensor of_input = (weighted - normed * (weighted * normed).mean(-1, true)) * on_host(factors);
  const Tensor of_weight = (incoming * normed).reshape({-1, shape[0]}).sum(0);
  return {is_needed[0] ? of_input.to(input.options()) : Tensor(), is_needed[1] ? of_weight.to(input.options()) : Tensor()};
}

// Only CUDA's kernel takes integers.
Tensor histogram(const Tensor& tensor, int64_t bins, const at::Scalar& least, const at::Scalar& most) {
  kernels++;
  InsideKernel inside;
  return on_host(tensor).to(at::kDouble).histc(bins, least, most).to(tensor.options());
}

Tensor as_strided(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, optional<int64_t> offset) {
  return at::native::as_strided_tensorimpl(tensor, size, stride, offset);
}

// A CPU build has CUDA entries for the operators whose source the two share, and they lead nowhere.
bool needs_replacing(const c10::OperatorName& name) {
  static const std::set<std::string> left_alone = {
      "aten::_copy_from", "aten::_copy_from_and_resize", "aten::_local_scalar_dense", "aten::copy_", "aten::empty",
      "aten::empty_strided", "aten::histc", "aten::is_set_to", "aten::record_stream", "aten::resize_", "aten::set_",
      "aten::_fused_rms_norm", "aten::_fused_rms_norm_backward"};
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  if (!op || !name.name.starts_with("aten::") || left_alone.contains(name.name)) return false;
  // These would choose one of CUDA's own operators, such as the depthwise convolution.
  if (name.overload_name.empty() && (name.name == "aten::convolution" || name.name == "aten::convolution_backward")) {
    return true;
  }
  const auto& results = op->schema().returns();
  const bool is_view = !results.empty() && results[0].alias_info() && !results[0].alias_info()->isWrite();
  return op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) && !is_view;
}

// Collectives

c10::IValue with_host_tensors(const c10::IValue& value) {
  if (value.isTensor()) return on_host(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t index = 0; index < list.size(); index++) list.set(index, with_host_tensors(list.get(index)));
  return list;
}

// The group's back end for CUDA is gloo. It is given the host's view of each tensor, and finishes before the next
// kernel, as NCCL does on a stream.
void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(c10::DispatchKey::CUDA)) return op.redispatchBoxed(keys, stack);
  for (auto each = stack->end() - op.schema().arguments().size(); each != stack->end(); each++) {
    *each = with_host_tensors(*each);
  }
  op.redispatchBoxed(keys, stack);
  if (!op.schema().returns().empty()) stack->back().toCustomClass<c10d::Work>()->wait();
}

// One device with one stream, whose work is always done.
struct Guard : c10::impl::DeviceGuardImplInterface {
  using Device = c10::Device;
  using Stream = c10::Stream;

  c10::DeviceType type() const override { return c10::kCUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return DEVICE_COUNT; }
  Device getDevice() const override { return DEVICE; }
  Device exchangeDevice(Device) const override { return DEVICE; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, DEVICE); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream) const override { return getStream(DEVICE); }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override { wait_for_device(); }
  void record(void**, const Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const c10::DeviceIndex) const override {}
  double elapsedTime(void*, void*, const c10::DeviceIndex) const override { return 0; }
};

}  // namespace

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return DEVICE_COUNT; }
  DeviceIndex getCurrentDevice() const override { return DEVICE.index(); }
  bool isPinnedPtr(const void* block) const override { return PinnedAllocator::owns(block); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};
REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at

namespace c10d {

// DDP insists on timing its device.
struct UnmeasuredTimer : Timer {
  explicit UnmeasuredTimer(c10::Device) {}
  optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};
C10_REGISTER_TYPED_CLASS(TimerRegistry, c10::kCUDA, UnmeasuredTimer);

}  // namespace c10d

REGISTER_ALLOCATOR(c10::DeviceType::CUDA, &allocator);
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, at::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", set_storage);
  library.impl("set_.source_Tensor", at::native::set_tensor_);
  library.impl("record_stream", [](Tensor&, at::Stream) {});
  library.impl("copy_", copy);
  library.impl("_copy_from", copy_from);
  library.impl("_copy_from_and_resize", copy_from_and_resize);
  library.impl("_local_scalar_dense", item);
  library.impl("histc", histogram);
  library.impl("_fused_rms_norm", rms_norm);
  library.impl("_fused_rms_norm_backward", rms_norm_backward);
  library.impl("as_strided", as_strided);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (needs_replacing(name)) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
    }
  }
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) { library.impl("scaled_dot_product_attention", attention); }

// Each is one kernel, as in its CUDA library.
TORCH_LIBRARY_IMPL(bitsandbytes, CUDA, library) {
  for (const char* name : {"quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
  }
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (name.name.starts_with("c10d::")) {
      library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
}

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>()); }

// What torch_cuda.py calls.
extern "C" {
int64_t simulated_device_count() { return DEVICE_COUNT; }
int64_t simulated_device_index() { return DEVICE.index(); }
int64_t simulated_live_bytes() { return live_bytes; }
int64_t simulated_peak_bytes() { return peak_bytes; }
void simulated_reset_peak() { peak_bytes = live_bytes.load(); }
void simulated_set_cap(int64_t size) { cap_bytes = size; }
int64_t simulated_kernels() { return kernels; }
int64_t simulated_sync_debug_mode() { return sync_debug_mode; }
void simulated_set_sync_debug_mode(int64_t mode) { sync_debug_mode = mode; }
void simulated_seed(int64_t seed) { device_generator().set_current_seed(seed); }

// False if there is no room, because an exception cannot pass through ctypes.
int64_t simulated_resize_storage(int64_t storage, int64_t size) try {
  resize_storage(*reinterpret_cast<c10::StorageImpl*>(storage), size);
  return true;
} catch (const c10::OutOfMemoryError&) {
  return false;
}

// `state` has the size of the CPU generator's state.
void simulated_read_generator(int64_t state) {
  const Tensor own = device_generator().get_state();
  std::memcpy(reinterpret_cast<void*>(state), own.data_ptr(), own.nbytes());
}

void simulated_write_generator(int64_t state) {
  const Tensor own = device_generator().get_state();
  std::memcpy(own.data_ptr(), reinterpret_cast<void*>(state), own.nbytes());
  device_generator().set_state(own);
}
}
