// A device named "cuda" for a CPU build of PyTorch. Its memory is the host's, and its kernels are the CPU's.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace {
using namespace c10;
const Device GPU(kCUDA, 0), HOST(kCPU);

struct Memory : Allocator {
  DataPtr allocate(size_t bytes) override {
    DataPtr data = GetCPUAllocator()->allocate(bytes);
    data.unsafe_set_device(GPU);
    return data;
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} memory;

// Every kernel has ended when its call returns, so one stream does for all, and every event has passed.
struct Streams : impl::NoOpDeviceGuardImpl<kCUDA> {
  static Stream only() { return Stream(Stream::DEFAULT, GPU); }
  Device getDevice() const override { return GPU; }
  Device exchangeDevice(Device) const override { return GPU; }
  Stream getStream(Device) const noexcept override { return only(); }
  Stream getDefaultStream(Device) const override { return only(); }
  Stream getNewStream(Device, int) const override { return only(); }
  Stream getStreamFromGlobalPool(Device, bool) const override { return only(); }
  Stream exchangeStream(Stream) const noexcept override { return only(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeEvent(void*) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
} streams;

struct Driver : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  at::Generator getNewGenerator(DeviceIndex) const override { return at::detail::createCPUGenerator(); }
};

struct Fields : TensorImpl {
  static constexpr auto device = &Fields::device_opt_;
};

void label(const Storage& storage, Device device) {
  StorageImpl* impl = storage.unsafeGetStorageImpl();
  if (impl->device().is_meta()) return;  // a fake tensor's
  impl->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  if (impl->allocator()) impl->set_allocator(device == GPU ? &memory : GetCPUAllocator());
}

void label(const at::Tensor& tensor, Device device) {
  TensorImpl* impl = tensor.unsafeGetTensorImpl();
  impl->_change_backend_component_keys(device);
  impl->*Fields::device = device;
  label(impl->unsafe_storage(), device);
}

void collect(const IValue& value, std::vector<at::Tensor>& tensors) {
  if (value.isList()) {
    for (const IValue& item : value.toListRef()) collect(item, tensors);
  } else if (value.isTensor() && value.toTensor().defined()) {
    tensors.push_back(value.toTensor());
  }
}

// For as long as it lives, the operands are on the host. So views, updates and resizing need no care.
struct OnHost {
  std::vector<at::Tensor> tensors;
  std::vector<Storage> storages;  // an operator may give a tensor another
  void add(const Storage& storage) {
    storages.push_back(storage);
    label(storage, HOST);
  }
  ~OnHost() {
    for (auto& tensor : tensors) label(tensor, GPU);
    for (auto& storage : storages) label(storage, GPU);
  }
};

// The same memory as tensors on the host, of which the originals and their storages know nothing.
IValue aliased(const IValue& value) {
  if (value.isList()) {
    impl::GenericList items(value.toList().elementType());
    for (const IValue& item : value.toListRef()) items.push_back(aliased(item));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().defined() || !value.toTensor().is_cuda()) return value;
  at::Tensor x = value.toTensor();
  void* data = const_cast<void*>(x.const_data_ptr());
  return at::from_blob(data, x.sizes(), x.strides(), [x](void*) {}, x.options().device(HOST));
}

void run_on_aliases(const OperatorHandle& op, Stack* stack) {
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  for (auto value = stack->end() - op.schema().arguments().size(); value != stack->end(); ++value)
    *value = aliased(*value);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

bool may_mix_devices(const std::string& name) {
  for (auto part : {"copy_", "index", "_foreach_", "is_set_to", "is_same_size"})
    if (name.find(part) != std::string::npos) return name != "aten::index_select" && name != "aten::index_add_";
  return false;
}

void run_on_host(const OperatorHandle& op, Stack* stack) {
  const FunctionSchema& schema = op.schema();
  // CUDA's kernels for lists of tensors write through constant pointers, which a lazy clone doesn't notice.
  bool takes_lists = schema.name().starts_with("aten::_foreach_") || schema.name().starts_with("aten::_fused_");
  if (takes_lists && schema.returns().empty()) return run_on_aliases(op, stack);
  std::vector<at::Tensor> operands, results;
  Device target = GPU;
  OnHost moved;
  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
    collect(*value, operands);
    if (value->isStorage() && value->toStorage().device() == GPU) moved.add(value->toStorage());
    if (value->isDevice()) {
      target = value->toDevice().is_cuda() ? GPU : value->toDevice();
      if (target == GPU) *value = HOST;
    }
  }
  bool has_host_operand = false;
  for (auto& tensor : operands) {
    if (tensor.is_cuda()) moved.tensors.push_back(tensor);
    else has_host_operand |= tensor.dim() > 0 && tensor.numel() > 0;
  }
  TORCH_CHECK(!has_host_operand || moved.tensors.empty() || may_mix_devices(schema.name()),
              "Expected all tensors to be on the same device, but ", schema.name(), " found cuda:0 and cpu");
  for (auto& tensor : moved.tensors) {
    moved.add(tensor.storage());
    label(tensor, HOST);
  }
  at::AutoDispatchBelowADInplaceOrView below_autograd;
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) collect(*value, results);
  for (auto& tensor : results) {
    auto is_it = [&](const at::Tensor& operand) { return operand.is_same(tensor); };
    if (target == GPU && std::none_of(operands.begin(), operands.end(), is_it)) label(tensor, GPU);
  }
}

const bool is_plugged_in = [] {
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Driver>(); });
  impl::registerDeviceGuard(kCUDA, &streams);
  SetAllocator(kCUDA, &memory);
  return true;
}();
}  // namespace

// For each operator that the CPU has a kernel for and the device has none. Composite ones come apart, as on a GPU.
extern "C" void borrow_kernels() {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames()) {
    auto op = Dispatcher::singleton().findSchema(name);
    if (!op || name.getNamespace() != "aten" || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) ||
        (op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) && !is_view) ||
        op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional))
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

// So that gloo can stand in for NCCL. Its threads go on after the call returns, so they get aliases.
extern "C" void borrow_collectives() {
  struct : WarningHandler { void process(const Warning&) override {} } silence;
  WarningUtils::WarningHandlerGuard replacing_quietly(&silence);
  auto* library = new torch::Library(torch::Library::IMPL, "c10d", DispatchKey::CUDA, __FILE__, __LINE__);
  for (const OperatorName& name : Dispatcher::singleton().getAllOpNames())
    if (name.getNamespace() == "c10d")
      library->impl(toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_aliases>());
}

extern "C" void resize_storage(StorageImpl* storage, size_t bytes) {
  DataPtr data = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) memory.copy_data(data.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(bytes);
}
