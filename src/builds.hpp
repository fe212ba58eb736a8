// The builds of kernels.cpp. Each exports only its `install`, which fills the slots of backend/cpu/prebuilt.hpp, and
// which may be called only on a CPU that has its instructions.
#pragma once

extern "C" {
void pullback_install_baseline();
void pullback_install_avx2();
void pullback_install_avx512();
void pullback_install_avx512_bf16();
}
