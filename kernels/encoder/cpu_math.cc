#include "kernels/encoder/cpu_math.h"

#include <algorithm>
#include <cmath>

// Highway compiles this file once for each instruction set.
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/encoder/cpu_math.cc"
#include "hwy/foreach_target.h"
// These must follow foreach_target.h.
#include "hwy/contrib/math/math-inl.h"
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ringattn::kernels::encoder_math::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

// Calls body(tag, index) for whole vectors, and then for the remaining values one at a time.
template <typename Body>
HWY_INLINE void ForEachVector(int64_t count, const Body& body) {
  const hn::ScalableTag<float> whole;
  const auto lanes = static_cast<int64_t>(hn::Lanes(whole));
  int64_t i = 0;
  for (; i + lanes <= count; i += lanes) body(whole, i);
  for (; i < count; ++i) body(hn::CappedTag<float, 1>(), i);
}

// exp(-x) for x >= 0, kept inside the range of Highway's Exp.
template <typename D, typename V>
HWY_INLINE V Decay(D d, V x) {
  return hn::Exp(d, hn::Neg(hn::Min(x, hn::Set(d, 87.0F))));
}

// The normal distribution function, from Abramowitz and Stegun's 7.1.26: erfc to within 1.5e-7.
template <typename D, typename V>
HWY_INLINE V NormalCdf(D d, V x) {
  const V one = hn::Set(d, 1.0F);
  const V z = hn::Mul(hn::Abs(x), hn::Set(d, 0.70710678F));
  const V t = hn::Div(one, hn::MulAdd(z, hn::Set(d, 0.3275911F), one));
  V series = hn::Set(d, 1.061405429F);
  for (const float coefficient : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F}) {
    series = hn::MulAdd(series, t, hn::Set(d, coefficient));
  }
  const V tail = hn::Mul(hn::Mul(series, t), hn::Mul(Decay(d, hn::Mul(z, z)), hn::Set(d, 0.5F)));
  return hn::IfThenElse(hn::Lt(x, hn::Zero(d)), tail, hn::Sub(one, tail));
}

template <typename D, typename V>
HWY_INLINE V Sigmoid(D d, V x) {
  const V one = hn::Set(d, 1.0F);
  const V decay = Decay(d, hn::Abs(x));
  return hn::Div(hn::IfThenElse(hn::Lt(x, hn::Zero(d)), decay, one), hn::Add(one, decay));
}

template <typename D, typename V>
HWY_INLINE V Activated(Activation activation, D d, V x) {
  switch (activation) {
    case Activation::kGelu:
      return hn::Mul(x, NormalCdf(d, x));
    case Activation::kGeluTanh: {  // (1 + tanh(y)) / 2 is sigmoid(2y).
      const V cubic = hn::MulAdd(hn::Mul(hn::Mul(x, x), x), hn::Set(d, 0.044715F), x);
      return hn::Mul(x, Sigmoid(d, hn::Mul(cubic, hn::Set(d, 1.59576912F))));
    }
    case Activation::kSilu:
      return hn::Mul(x, Sigmoid(d, x));
    case Activation::kRelu:
      break;
  }
  return hn::IfThenZeroElse(hn::Lt(x, hn::Zero(d)), x);  // Unlike Max, this keeps a NaN.
}

void Activate(Activation activation, float* values, int64_t count) {
  ForEachVector(count, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(Activated(activation, d, hn::LoadU(d, values + i)), d, values + i);
  });
}

// The mean of term(tag, values) over a row.
template <typename Term>
HWY_INLINE float MeanOf(const float* row, int64_t width, const Term& term) {
  const hn::ScalableTag<float> whole;
  const hn::CappedTag<float, 1> one;
  const auto lanes = static_cast<int64_t>(hn::Lanes(whole));
  auto sums = hn::Zero(whole);
  int64_t i = 0;
  for (; i + lanes <= width; i += lanes) {
    sums = hn::Add(sums, term(whole, hn::LoadU(whole, row + i)));
  }
  float sum = hn::GetLane(hn::SumOfLanes(whole, sums));
  for (; i < width; ++i) sum += hn::GetLane(term(one, hn::LoadU(one, row + i)));
  return sum / static_cast<float>(width);
}

void Normalize(NormKind kind, float* row, int64_t width, const float* weight, float epsilon) {
  const auto itself = [](auto /*d*/, auto x) HWY_ATTR { return x; };
  const float mean = kind == NormKind::kLayer ? MeanOf(row, width, itself) : 0;
  const float variance = MeanOf(row, width, [mean](auto d, auto x) HWY_ATTR {
    const auto centred = hn::Sub(x, hn::Set(d, mean));
    return hn::Mul(centred, centred);
  });
  const float scale = 1 / std::sqrt(variance + epsilon);
  ForEachVector(width, [&](auto d, int64_t i) HWY_ATTR {
    const auto unit = hn::Mul(hn::Sub(hn::LoadU(d, row + i), hn::Set(d, mean)), hn::Set(d, scale));
    hn::StoreU(hn::Mul(unit, hn::LoadU(d, weight + i)), d, row + i);
  });
}

// Four rows by two columns at a time. At an edge the last row or column stands in for those beyond.
void MultiplyRows(const float* in, const float* weight, int64_t rows, int64_t columns,
                  int64_t depth, float* out) {
  const hn::ScalableTag<float> d;
  const auto lanes = static_cast<int64_t>(hn::Lanes(d));
  const int64_t whole = depth / lanes * lanes;
  for (int64_t row = 0; row < rows; row += 4) {
    const auto row_at = [&](int i) { return std::min(row + i, rows - 1); };
    for (int64_t left = 0; left < columns; left += 2) {
      const int64_t right = std::min(left + 1, columns - 1);
      auto left0 = hn::Zero(d), left1 = left0, left2 = left0, left3 = left0;
      auto right0 = left0, right1 = left0, right2 = left0, right3 = left0;
      for (int64_t k = 0; k < whole; k += lanes) {
        const auto left_weights = hn::LoadU(d, weight + left * depth + k);
        const auto right_weights = hn::LoadU(d, weight + right * depth + k);
        const auto add = [&](int i, auto& left_sums, auto& right_sums) HWY_ATTR {
          const auto x = hn::LoadU(d, in + row_at(i) * depth + k);
          left_sums = hn::MulAdd(x, left_weights, left_sums);
          right_sums = hn::MulAdd(x, right_weights, right_sums);
        };
        add(0, left0, right0);
        add(1, left1, right1);
        add(2, left2, right2);
        add(3, left3, right3);
      }
      const auto finish = [&](int i, auto left_sums, auto right_sums) HWY_ATTR {
        out[row_at(i) * columns + left] = hn::GetLane(hn::SumOfLanes(d, left_sums));
        out[row_at(i) * columns + right] = hn::GetLane(hn::SumOfLanes(d, right_sums));
      };
      finish(0, left0, right0);
      finish(1, left1, right1);
      finish(2, left2, right2);
      finish(3, left3, right3);
    }
  }
  for (int64_t k = whole; k < depth; ++k) {
    for (int64_t i = 0; i < rows * columns; ++i) {
      out[i] = std::fma(in[i / columns * depth + k], weight[i % columns * depth + k], out[i]);
    }
  }
}

void AddTo(float* to, const float* from, int64_t count) {
  ForEachVector(count, [&](auto d, int64_t i) HWY_ATTR {
    hn::StoreU(hn::Add(hn::LoadU(d, to + i), hn::LoadU(d, from + i)), d, to + i);
  });
}

}  // namespace ringattn::kernels::encoder_math::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringattn::kernels::encoder_math {

HWY_EXPORT(Activate);
HWY_EXPORT(Normalize);
HWY_EXPORT(MultiplyRows);
HWY_EXPORT(AddTo);

void Activate(Activation activation, float* values, int64_t count) {
  HWY_DYNAMIC_DISPATCH(Activate)(activation, values, count);
}

void Normalize(NormKind kind, float* row, int64_t width, const float* weight, float epsilon) {
  HWY_DYNAMIC_DISPATCH(Normalize)(kind, row, width, weight, epsilon);
}

void MultiplyRows(const float* in, const float* weight, int64_t rows, int64_t columns,
                  int64_t depth, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyRows)(in, weight, rows, columns, depth, out);
}

void Add(float* to, const float* from, int64_t count) {
  HWY_DYNAMIC_DISPATCH(AddTo)(to, from, count);
}

}  // namespace ringattn::kernels::encoder_math
#endif
