#pragma once

namespace autotrainer {

/// On a feature map of a few pixels, oneDNN spends most of its time reordering weights, and most
/// kernel taps see only padding. While this is on, an ungrouped fp32 2-D convolution on the CPU
/// with at most 16 output pixels is one matrix product over the whole batch, of only those taps
/// that touch the image. Every other convolution is torch's own.
void enable_small_conv(bool on);
bool small_conv_enabled();

}  // namespace autotrainer
