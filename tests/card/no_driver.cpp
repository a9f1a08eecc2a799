// Lets torch's CPU build run autograd on fake CUDA tensors. The engine asks for a device guard, its
// streams and a context; nothing is ever queued on them, so one stream that does nothing will do.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
};

struct OneStreamGuard : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  const Stream only{Stream::DEFAULT, Device(kCUDA, 0)};

  Device getDevice() const override { return only.device(); }
  Stream getStream(Device) const noexcept override { return only; }
  Stream getDefaultStream(Device) const override { return only; }
  Stream exchangeStream(Stream) const noexcept override { return only; }
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

REGISTER_CUDA_HOOKS(CUDAHooks);
C10_REGISTER_GUARD_IMPL(CUDA, OneStreamGuard);

}  // namespace at
