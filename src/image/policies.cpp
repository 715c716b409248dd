// Lists the policies of AutoAugment, from Cubuk et al., "AutoAugment: Learning Augmentation
// Strategies from Data" (2019).

#include "autotrainer/image/transforms.h"

namespace autotrainer::image {
namespace {

std::array<PolicyStep, 2> both(Augmentation first, double first_p, int first_magnitude,
                               Augmentation second, double second_p, int second_magnitude) {
  return {PolicyStep{.kind = first, .p = first_p, .magnitude = first_magnitude},
          PolicyStep{.kind = second, .p = second_p, .magnitude = second_magnitude}};
}

}  // namespace

Policy imagenet_policy() {
  using enum Augmentation;
  return {both(posterize, 0.4, 8, rotate, 0.6, 9),  both(solarize, 0.6, 5, autocontrast, 0.6, 0),
          both(equalize, 0.8, 0, equalize, 0.6, 0), both(posterize, 0.6, 7, posterize, 0.6, 6),
          both(equalize, 0.4, 0, solarize, 0.2, 4), both(equalize, 0.4, 0, rotate, 0.8, 8),
          both(solarize, 0.6, 3, equalize, 0.6, 0), both(posterize, 0.8, 5, equalize, 1, 0),
          both(rotate, 0.2, 3, solarize, 0.6, 8),   both(equalize, 0.6, 0, posterize, 0.4, 6),
          both(rotate, 0.8, 8, color, 0.4, 0),      both(rotate, 0.4, 9, equalize, 0.6, 0),
          both(equalize, 0, 0, equalize, 0.8, 0),   both(invert, 0.6, 0, equalize, 1, 0),
          both(color, 0.6, 4, contrast, 1, 8),      both(rotate, 0.8, 8, color, 1, 2),
          both(color, 0.8, 8, solarize, 0.8, 7),    both(sharpness, 0.4, 7, invert, 0.6, 0),
          both(shear_x, 0.6, 5, equalize, 1, 0),    both(color, 0.4, 0, equalize, 0.6, 0),
          both(equalize, 0.4, 0, solarize, 0.2, 4), both(solarize, 0.6, 5, autocontrast, 0.6, 0),
          both(invert, 0.6, 0, equalize, 1, 0),     both(color, 0.6, 4, contrast, 1, 8),
          both(equalize, 0.8, 0, equalize, 0.6, 0)};
}

Policy cifar10_policy() {
  using enum Augmentation;
  return {both(invert, 0.1, 0, contrast, 0.2, 6),
          both(rotate, 0.7, 2, translate_x, 0.3, 9),
          both(sharpness, 0.8, 1, sharpness, 0.9, 3),
          both(shear_y, 0.5, 8, translate_y, 0.7, 9),
          both(autocontrast, 0.5, 0, equalize, 0.9, 0),
          both(shear_y, 0.2, 7, posterize, 0.3, 7),
          both(color, 0.4, 3, brightness, 0.6, 7),
          both(sharpness, 0.3, 9, brightness, 0.7, 9),
          both(equalize, 0.6, 0, equalize, 0.5, 0),
          both(contrast, 0.6, 7, sharpness, 0.6, 5),
          both(color, 0.7, 7, translate_x, 0.5, 8),
          both(equalize, 0.3, 0, autocontrast, 0.4, 0),
          both(translate_y, 0.4, 3, sharpness, 0.2, 6),
          both(brightness, 0.9, 6, color, 0.2, 8),
          both(solarize, 0.5, 2, invert, 0, 0),
          both(equalize, 0.2, 0, autocontrast, 0.6, 0),
          both(equalize, 0.2, 0, equalize, 0.6, 0),
          both(color, 0.9, 9, equalize, 0.6, 0),
          both(autocontrast, 0.8, 0, solarize, 0.2, 8),
          both(brightness, 0.1, 3, color, 0.7, 0),
          both(solarize, 0.4, 5, autocontrast, 0.9, 0),
          both(translate_y, 0.9, 9, translate_y, 0.7, 9),
          both(autocontrast, 0.9, 0, solarize, 0.8, 3),
          both(equalize, 0.8, 0, invert, 0.1, 0),
          both(translate_y, 0.7, 9, autocontrast, 0.9, 0)};
}

Policy svhn_policy() {
  using enum Augmentation;
  return {both(shear_x, 0.9, 4, invert, 0.2, 0),       both(shear_y, 0.9, 8, invert, 0.7, 0),
          both(equalize, 0.6, 0, solarize, 0.6, 6),    both(invert, 0.9, 0, equalize, 0.6, 0),
          both(equalize, 0.6, 0, rotate, 0.9, 3),      both(shear_x, 0.9, 4, autocontrast, 0.8, 0),
          both(shear_y, 0.9, 8, invert, 0.4, 0),       both(shear_y, 0.9, 5, solarize, 0.2, 6),
          both(invert, 0.9, 0, autocontrast, 0.8, 0),  both(equalize, 0.6, 0, rotate, 0.9, 3),
          both(shear_x, 0.9, 4, solarize, 0.3, 3),     both(shear_y, 0.8, 8, invert, 0.7, 0),
          both(equalize, 0.9, 0, translate_y, 0.6, 6), both(invert, 0.9, 0, equalize, 0.6, 0),
          both(contrast, 0.3, 3, rotate, 0.8, 4),      both(invert, 0.8, 0, translate_y, 0, 2),
          both(shear_y, 0.7, 6, solarize, 0.4, 8),     both(invert, 0.6, 0, rotate, 0.8, 4),
          both(shear_y, 0.3, 7, translate_x, 0.9, 3),  both(shear_x, 0.1, 6, invert, 0.6, 0),
          both(solarize, 0.7, 2, translate_y, 0.6, 7), both(shear_y, 0.8, 4, invert, 0.8, 0),
          both(shear_x, 0.7, 9, translate_y, 0.8, 3),  both(shear_y, 0.8, 5, autocontrast, 0.7, 0),
          both(shear_x, 0.7, 2, invert, 0.1, 0)};
}

}  // namespace autotrainer::image
