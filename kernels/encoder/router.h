// One row's choice of experts, for every back end.
#pragma once

#include <cmath>

#include "kernels/encoder/experts.h"
#include "kernels/random.h"

namespace ringattn::kernels {

// Fills the row's choices and shares. Among equal logits the lower expert comes first. A NaN counts
// as the largest, so the choices are always valid and the shares then carry it to the output.
template <typename T>
RINGATTN_HOST_DEVICE void ChooseExperts(const T* logits, bool renormalize, const Routing& routing,
                                        int64_t row) {
  int32_t* choices = routing.choices + row * routing.active;
  float* shares = routing.shares + row * routing.active;
  const auto logit = [&](int expert) { return static_cast<float>(logits[expert]); };
  const auto key = [&](int expert) { return std::isnan(logit(expert)) ? INFINITY : logit(expert); };
  float last_key = INFINITY;
  int last = -1;
  for (int i = 0; i < routing.active; ++i) {
    float best_key = 0;
    int best = -1;
    for (int expert = 0; expert < routing.experts; ++expert) {
      const float own = key(expert);
      const bool is_left = own < last_key || (own == last_key && expert > last);
      if (is_left && (best < 0 || own > best_key)) {
        best_key = own;
        best = expert;
      }
    }
    last_key = best_key;
    choices[i] = last = best;
  }

  const float top = logit(choices[0]);
  float sum = 0;
  for (int i = 0; i < (renormalize ? routing.active : routing.experts); ++i) {
    sum += expf(logit(renormalize ? choices[i] : i) - top);
  }
  for (int i = 0; i < routing.active; ++i) shares[i] = expf(logit(choices[i]) - top) / sum;
}

}  // namespace ringattn::kernels
