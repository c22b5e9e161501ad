// A CUDA device in main memory. Its tensors are ordinary ones on "cuda", with real values: each operator checks their
// devices as a GPU's would, and then runs the CPU's kernel on the same bytes. It must be loaded before torch is.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <atomic>
#include <fstream>
#include <set>

namespace {
using c10::Device, c10::DeviceIndex, c10::DispatchKey, c10::IValue, c10::Stream;

DeviceIndex devices = 1;
thread_local DeviceIndex current = 0;
std::atomic<long> waits{0};

struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  Device getDevice() const override { return Device(c10::kCUDA, current); }
  void setDevice(Device device) const override {
    TORCH_CHECK(device.index() < devices, "CUDA error: invalid device ordinal");
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(Device device) const noexcept override { current = device.has_index() ? device.index() : current; }
  Device exchangeDevice(Device device) const override {
    Device old = getDevice();
    setDevice(device);
    return old;
  }
  Stream getStream(Device device) const noexcept override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const noexcept override { return stream; }
  DeviceIndex deviceCount() const noexcept override { return devices; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
} guard;

struct Memory : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    return {data, data, c10::free_cpu, guard.getDevice()};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

// The same bytes, said to be on another device.
at::Tensor seen_on(Device device, const at::Tensor& tensor) {
  auto* owner = new c10::Storage(tensor.storage());
  c10::DataPtr data(owner->mutable_data(), owner, [](void* kept) { delete static_cast<c10::Storage*>(kept); }, device);
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(data), &memory, device.is_cuda());
  c10::DispatchKeySet keys(device.is_cuda() ? DispatchKey::CUDA : DispatchKey::CPU);
  at::Tensor seen = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, tensor.dtype());
  seen.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return seen;
}

template <typename Change> IValue mapped(const IValue& value, Change change) {
  if (value.isTensor()) return value.toTensor().defined() ? IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& each : value.toListRef()) list.push_back(mapped(each, change));
  return list;
}

// The host has to wait for the result of these.
const std::set<std::string> READS = {"aten::_local_scalar_dense", "aten::nonzero", "aten::masked_select", "aten::equal",
                                     "aten::_unique2", "aten::bincount"};

// So that a test can tell which programs really computed here.
bool note_this_program() {
  if (const char* log = std::getenv("TRAINWRIGHT_TEST_CUDA_PROGRAMS"))
    std::ofstream(log, std::ios::app) << std::ifstream("/proc/self/cmdline").rdbuf() << "\n";
  return true;
}

void on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  const size_t count = schema.arguments().size(), first = stack->size() - count;
  const std::vector<IValue> given(stack->begin() + first, stack->end());
  const bool copies = schema.name() == "aten::copy_";
  if (schema.name() == "aten::mm") [[maybe_unused]] static const bool noted = note_this_program();
  std::optional<Device> place;
  for (size_t at = 0; at < count; at++) {
    const bool written = schema.arguments()[at].alias_info() && schema.arguments()[at].alias_info()->isWrite();
    (*stack)[first + at] = mapped(given[at], [&](const at::Tensor& tensor) {
      const bool allowed = tensor.is_cuda() ? !place || *place == tensor.device()
                                            : (tensor.dim() == 0 && !written) || given[at].isOptionalTensorList();
      TORCH_CHECK(allowed || copies, "Expected all tensors to be on the same device, but ", schema.name(), " got ",
                  schema.arguments()[at].name(), " on ", tensor.device());
      if (!tensor.is_cuda()) return tensor;
      place = tensor.device();
      // An empty `out` is for the kernel to resize.
      return written && tensor.sizes().equals({0}) ? tensor.cpu() : seen_on(c10::kCPU, tensor);
    });
    if (given[at].isDevice() && given[at].toDevice().is_cuda()) {
      place = guard.getStream(given[at].toDevice()).device();
      (*stack)[first + at] = Device(c10::kCPU);
    }
  }
  if (copies) {
    const at::Tensor &to = given[0].toTensor(), &from = given[1].toTensor();
    if (!to.numel()) return (void)(stack->resize(first), stack->push_back(given[0]));
    waits += to.is_cuda() != from.is_cuda() && !given[2].toBool();
  }
  waits += READS.count(schema.name());
  const std::vector<IValue> passed(stack->begin() + first, stack->end());
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);

  for (size_t at = 0; at < schema.returns().size(); at++) {
    IValue& result = (*stack)[first + at];
    result = mapped(result, [&](const at::Tensor& tensor) {
      for (size_t source = 0; source < count; source++) {
        if (!passed[source].isTensor() || !passed[source].toTensor().is_same(tensor)) continue;
        const at::Tensor& original = given[source].toTensor();
        if (original.sizes() != tensor.sizes()) original.resize_(tensor.sizes()).copy_(tensor, true);
        return original;
      }
      return seen_on(*place, tensor);
    });
  }
}

// Views, and operators that change only what a tensor says of its storage.
void as_it_is(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
}

void nothing(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
}

// DDP wants one for its statistics.
struct NoTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

struct Quiet : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};
}  // namespace

namespace at {
struct SimulatedHooks : CUDAHooksInterface {
  SimulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return devices; }
  DeviceIndex getCurrentDevice() const override { return current; }
  bool isPinnedPtr(const void*) const override { return true; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Allocator* getCUDADeviceAllocator() const override { return &memory; }
  const Generator& getDefaultGenerator(DeviceIndex) const override { return detail::getDefaultCPUGenerator(); }
  Generator getNewGenerator(DeviceIndex) const override { return detail::createCPUGenerator(); }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, SimulatedHooks)
}  // namespace at

extern "C" {
// Once torch is loaded, so that these take the place of a CUDA build's own.
void install(int count) {
  devices = count;
  c10::impl::registerDeviceGuard(c10::kCUDA, &guard);
  c10::SetAllocator(c10::kCUDA, &memory, 255);
  c10d::TimerRegistry()->Register(c10::kCUDA, [](Device) { return std::make_unique<NoTimer>(); }, c10::REGISTRY_PREFERRED);
  Quiet quiet;
  c10::WarningUtils::WarningHandlerGuard overriding(&quiet);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    const bool has_cpu = op->hasKernelForDispatchKey(DispatchKey::CPU) || name.name == "aten::copy_";
    const bool has_cuda = op->hasKernelForDispatchKey(DispatchKey::CUDA);
    if (!op->hasSchema() || !(has_cpu || has_cuda || name.name == "aten::record_stream")) continue;
    const auto& returns = op->schema().returns();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    using Kernel = c10::KernelFunction;
    auto kernel = name.name == "aten::record_stream" ? Kernel::makeFromBoxedFunction<&nothing>()
                  : is_view || name.name == "aten::set_" || name.name == "aten::resize_"
                      ? Kernel::makeFromBoxedFunction<&as_it_is>()
                      : Kernel::makeFromBoxedFunction<&on_host>();
    new auto(dispatcher.registerImpl(name, DispatchKey::CUDA, std::move(kernel), std::nullopt, nullptr, "simulated"));
  }
  // For operators that libraries define later.
  (new torch::Library(torch::Library::IMPL, "_", DispatchKey::CUDA, __FILE__, __LINE__))
      ->fallback(torch::CppFunction::makeFromBoxedFunction<&on_host>());
}

int get_device() { return current; }
void set_device(int index) { guard.setDevice(Device(c10::kCUDA, index)); }
long add_waits(long more) { return waits += more; }

void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DeviceGuard there(storage->device());
  c10::DataPtr data = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) memory.copy_data(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
}
