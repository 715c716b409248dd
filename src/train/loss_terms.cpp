// Walks from a loss through the arithmetic on single numbers, down to its reductions.

#include "train/loss_terms.h"

#include <ATen/ATen.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_set>

namespace autotrainer {
namespace {

namespace nodes = torch::autograd::generated;
using GraphEdge = torch::autograd::Edge;
using TermKind = LossTerm::Kind;

/// Returns whether the edge comes from one of these operators. "Sum" matches "SumBackward1".
bool comes_from(const GraphEdge& edge, std::initializer_list<std::string_view> operators) {
  const auto name = edge.function->name();
  const auto stem = std::string_view(name).substr(0, name.rfind("Backward"));
  return std::ranges::find(operators, stem) != operators.end();
}

c10::SymIntArrayRef shape_at(const GraphEdge& edge) {
  const auto& metadata = edge.function->input_metadata(edge.input_nr);
  return metadata.is_nested_tensor() ? c10::SymIntArrayRef() : metadata.shape_as_dim_vector();
}

double elements_at(const GraphEdge& edge) {
  double count = 1;
  for (const auto& size : shape_at(edge)) {
    count *= static_cast<double>(size.guard_int(__FILE__, __LINE__));
  }
  return count;
}

std::vector<GraphEdge> operands_of(const GraphEdge& edge) {
  auto operands = edge.function->next_edges();
  std::erase_if(operands, [](const GraphEdge& each) { return !each.is_valid(); });
  return operands;
}

bool is_arithmetic(const GraphEdge& edge) {
  return comes_from(edge, {"Add", "Sub", "Rsub", "Mul", "Div", "Neg"});
}

bool keeps_values(const GraphEdge& edge) {
  return comes_from(edge, {"ToCopy", "Clone", "Alias", "View", "UnsafeView", "ReshapeAlias",
                           "Squeeze", "Unsqueeze", "Expand"});
}

/// Returns whether the value follows from parameters alone, as weight decay does.
bool is_penalty(const GraphEdge& edge) {
  if (edge.function->num_outputs() == 0) {
    return true;
  }
  // The graph does not show a batch, so an operator that could take one ends the search.
  const bool takes_no_batch =
      keeps_values(edge) || (is_arithmetic(edge) && elements_at(edge) == 1) ||
      comes_from(edge, {"Pow", "Abs", "Sum", "Mean", "Norm", "LinalgVectorNorm", "Stack", "Cat",
                        "Exp", "Log", "Neg", "Select", "Sqrt", "Softplus", "Sigmoid"});
  return takes_no_batch && std::ranges::all_of(operands_of(edge), is_penalty);
}

/// Returns the first edge that passes `test`, looking through a few linear operators.
template <typename Test>
std::optional<GraphEdge> find_beneath(const GraphEdge& edge, const Test& test, int depth = 4) {
  if (test(edge)) {
    return edge;
  }
  if (depth > 0 && (is_arithmetic(edge) || keeps_values(edge))) {
    for (const auto& operand : operands_of(edge)) {
      if (auto found = find_beneath(operand, test, depth - 1)) {
        return found;
      }
    }
  }
  return std::nullopt;
}

bool is_stack_of_numbers(const GraphEdge& edge) {
  return comes_from(edge, {"Stack"}) &&
         std::ranges::all_of(operands_of(edge), [](auto& each) { return shape_at(each).empty(); });
}

bool is_ratio(const GraphEdge& edge) {
  return comes_from(edge, {"Div"}) && operands_of(edge).size() > 1;
}

bool is_divided(const GraphEdge& edge) { return comes_from(edge, {"Mean", "Div"}); }

template <typename Node>
const Node* node_at(const GraphEdge& edge) {
  return dynamic_cast<const Node*>(edge.function.get());
}

/// Returns the reduction of one of torch's losses, or no value for another operator.
template <typename... Nodes>
std::optional<std::int64_t> reduction_at(const GraphEdge& edge) {
  std::optional<std::int64_t> reduction;
  const auto read = [&](const auto* node) {
    reduction = node != nullptr ? node->reduction : reduction;
  };
  (read(node_at<Nodes>(edge)), ...);
  return reduction;
}

/// Returns the term of one of torch's own losses, or no value for another operator.
std::optional<LossTerm> stock_term(const GraphEdge& edge) {
  const auto reduction =
      reduction_at<nodes::NllLossBackward0, nodes::NllLoss2DBackward0, nodes::MseLossBackward0,
                   nodes::BinaryCrossEntropyBackward0, nodes::BinaryCrossEntropyWithLogitsBackward0,
                   nodes::SmoothL1LossBackward0, nodes::HuberLossBackward0,
                   nodes::SoftMarginLossBackward0, nodes::MultiMarginLossBackward0,
                   nodes::MultilabelMarginLossBackward0>(edge);
  if (!reduction || *reduction == at::Reduction::None) {
    return std::nullopt;
  }
  if (*reduction == at::Reduction::Sum) {
    return LossTerm{.kind = TermKind::sum};
  }
  const auto counted = [&](const auto* node) {
    const auto total = node->total_weight_.unpack(edge.function);
    return LossTerm{.kind = TermKind::counted, .count = total.template item<double>()};
  };
  if (const auto* node = node_at<nodes::NllLossBackward0>(edge)) {
    return counted(node);
  }
  if (const auto* node = node_at<nodes::NllLoss2DBackward0>(edge)) {
    return counted(node);
  }
  return LossTerm{.kind = TermKind::mean, .count = elements_at(operands_of(edge).front())};
}

/// Returns the divisor of a division by a number that has no gradient, and otherwise no value.
std::optional<double> divisor_at(const GraphEdge& edge) {
  if (const auto* node = node_at<nodes::DivBackward1>(edge)) {
    return node->other.toDouble();
  }
  const auto* node = node_at<nodes::DivBackward0>(edge);
  if (node == nullptr || node->next_edge(1).is_valid()) {
    return std::nullopt;
  }
  return node->other_.unpack().item<double>();
}

template <typename Node>
bool ignores_all(const Node* node) {
  return node != nullptr &&
         node->target_.unpack().eq(node->ignore_index.expect_int()).all().template item<bool>();
}

/// Returns the factor without a gradient that the values at the edge were multiplied by, if any.
at::Tensor factor_at(const GraphEdge& edge) {
  const auto* node = node_at<nodes::MulBackward0>(edge);
  if (node == nullptr || operands_of(edge).size() != 1) {
    return {};
  }
  return (node->next_edge(0).is_valid() ? node->other_ : node->self_).unpack();
}

/// Returns whether the values were multiplied by fractions that add up to 1. Their sum is a mean.
bool is_normalized(const GraphEdge& edge) {
  const auto shares = factor_at(edge);
  return shares.defined() && shares.is_floating_point() && shares.numel() > 1 &&
         shares.max().item<double>() < 1 && std::abs(shares.sum().item<double>() - 1) < 1e-3;
}

/// Returns whether the edge comes from a `Node` that reduces the first dimension, the samples'.
template <typename Node>
bool reduces_rows(const GraphEdge& edge) {
  const auto* node = node_at<Node>(edge);
  return node != nullptr && node->dim.list && std::ranges::count(*node->dim.list, 0) > 0;
}

/// Returns whether the values at the edge are all ignored or masked out, or there are none.
bool holds_no_target(const GraphEdge& edge) {
  if (const auto mask = factor_at(edge); mask.defined()) {
    return !mask.any().item<bool>();
  }
  if (const auto* node = node_at<nodes::WhereBackward0>(edge);
      node != nullptr && operands_of(edge).size() == 1) {
    const auto condition = node->condition_.unpack();
    return node->next_edge(0).is_valid() ? !condition.any().item<bool>()
                                         : condition.all().item<bool>();
  }
  if (const auto* node = node_at<nodes::MaskedFillBackward0>(edge)) {
    return node->mask_.unpack().all().item<bool>();
  }
  if (comes_from(edge, {"Sum", "Dot"})) {
    return find_beneath(operands_of(edge).front(), holds_no_target).has_value();
  }
  return elements_at(edge) == 0 || ignores_all(node_at<nodes::NllLossBackward0>(edge)) ||
         ignores_all(node_at<nodes::NllLoss2DBackward0>(edge));
}

/// Returns whether a divisor of 1 stands for no targets, as `mask.sum().clamp(min=1)` may. A plain
/// number does not, since it may be the number of samples.
bool is_clamped(const GraphEdge& division) {
  const auto* node = node_at<nodes::DivBackward0>(division);
  return node != nullptr && !node->other_.unpack().unsafeGetTensorImpl()->is_wrapped_number() &&
         find_beneath(operands_of(division).front(), holds_no_target).has_value();
}

/// Returns whether the edge comes from the product of two values that both depend on the batch.
bool is_product(const GraphEdge& edge) {
  if (!comes_from(edge, {"Mul"})) {
    return false;
  }
  const auto operands = operands_of(edge);
  return operands.size() > 1 && std::ranges::none_of(operands, is_penalty);
}

/// Returns the term of a mean over the values at the edge.
LossTerm mean_of(const GraphEdge& input) {
  if (find_beneath(input, is_ratio) || find_beneath(input, reduces_rows<nodes::SumBackward1>)) {
    return {.kind = TermKind::unknown};
  }
  const auto inner = find_beneath(input, reduces_rows<nodes::MeanBackward1>);
  return {.kind = TermKind::mean,
          .count = elements_at(inner ? operands_of(*inner).front() : input)};
}

/// Returns the number that one value was multiplied by, or no value for another operator.
std::optional<double> multiplier_at(const GraphEdge& edge) {
  if (const auto* node = node_at<nodes::MulBackward1>(edge)) {
    return node->other.toDouble();
  }
  const auto factor = factor_at(edge);
  return factor.defined() && factor.numel() == 1 ? std::optional(factor.item<double>())
                                                 : std::nullopt;
}

/// Returns whether the value follows, within a few operators, from one row of a tensor.
bool starts_from_one_row(const GraphEdge& edge, int depth = 6) {
  const auto* select = node_at<nodes::SelectBackward0>(edge);
  const auto* unbind = node_at<nodes::UnbindBackward0>(edge);
  if ((select != nullptr && select->dim == 0) || (unbind != nullptr && unbind->dim == 0)) {
    return true;
  }
  const auto operands = operands_of(edge);
  return depth > 0 && !operands.empty() && starts_from_one_row(operands.front(), depth - 1);
}

/// What happens to a value on its way to the loss.
struct Scaling {
  std::optional<double> divisor = {};
  std::optional<double> factor = {};
  bool is_in_mean = false;  ///< Whether it is one of some numbers that are stacked and averaged.
};

class TermWalk {
 public:
  explicit TermWalk(const GraphEdge& edge, Scaling scaling = {}) { visit(edge, scaling); }

  std::vector<LossTerm> terms;
  std::vector<GraphEdge> divisions;

 private:
  void visit(const GraphEdge& edge, Scaling scaling) {
    if (!seen_.insert(edge.function.get()).second) {
      return;
    }
    if (const auto term = stock_term(edge)) {
      add(*term, edge, scaling);
    } else if (comes_from(edge, {"Div"})) {
      visit_division(edge, scaling);
    } else if ((is_arithmetic(edge) && !is_product(edge)) || keeps_values(edge) ||
               comes_from(edge, {"_DDPSink", "BackwardHookFunction"})) {
      if (const auto multiplier = multiplier_at(edge)) {
        scaling.factor = scaling.factor.value_or(1) * *multiplier;
      }
      visit_operands(edge, scaling);
    } else if (is_penalty(edge)) {
      terms.push_back({.kind = TermKind::penalty});
    } else if ((comes_from(edge, {"Sum", "Mean"}) ||
                (scaling.divisor && comes_from(edge, {"Dot"}))) &&
               shape_at(edge).empty()) {
      visit_reduction(edge, scaling);
    } else {
      terms.push_back({.kind = TermKind::unknown});
    }
  }

  void visit_operands(const GraphEdge& edge, Scaling scaling) {
    for (const auto& operand : operands_of(edge)) {
      if (elements_at(operand) == 1) {
        visit(operand, scaling);
      }
    }
  }

  void visit_division(const GraphEdge& edge, Scaling scaling) {
    divisions.push_back(edge);
    if (const auto own = divisor_at(edge)) {
      const double count = *own == 1 && is_clamped(edge) ? 0 : std::abs(*own);
      scaling.divisor = scaling.divisor.value_or(1) * count;
      visit_operands(edge, scaling);
    } else if (is_penalty(operands_of(edge).back())) {
      visit_operands(edge, scaling);
    } else {
      terms.push_back({.kind = TermKind::unknown});
    }
  }

  void visit_reduction(const GraphEdge& edge, Scaling scaling) {
    const auto input = operands_of(edge).front();
    if (const auto stack = find_beneath(input, is_stack_of_numbers)) {
      scaling.is_in_mean |= comes_from(edge, {"Mean"});
      visit_operands(*stack, scaling);
    } else if (elements_at(input) == 1 && adopt(TermWalk(input, scaling))) {
      return;
    } else if (comes_from(edge, {"Mean"})) {
      add(mean_of(input), edge, scaling);
    } else {  // The sum of values that were divided may be a mean.
      const bool is_unclear = !scaling.divisor && (find_beneath(input, is_divided) ||
                                                   find_beneath(input, is_normalized));
      add({.kind = is_unclear ? TermKind::unknown : TermKind::sum}, edge, scaling);
    }
  }

  /// Takes over the terms beneath the reduction of one number. Returns false if they are unknown,
  /// as when that number is the loss of a batch's only sample.
  bool adopt(const TermWalk& inner) {
    if (std::ranges::count(inner.terms, TermKind::unknown, &LossTerm::kind) > 0) {
      return false;
    }
    terms.insert(terms.end(), inner.terms.begin(), inner.terms.end());
    divisions.insert(divisions.end(), inner.divisions.begin(), inner.divisions.end());
    return true;
  }

  void add(LossTerm term, const GraphEdge& edge, Scaling scaling) {
    if (term.kind == TermKind::sum && scaling.divisor) {
      term = {.kind = TermKind::counted, .count = 1, .is_quotient = true};
    }
    term.count *= scaling.divisor.value_or(1);
    term.kind = std::isfinite(term.count) && term.count >= 0 ? term.kind : TermKind::unknown;
    term.factor = scaling.factor;
    const bool is_averaged = scaling.is_in_mean || scaling.divisor;
    term.is_of_one_row = is_averaged && !term.is_quotient && starts_from_one_row(edge);
    terms.push_back(term);
  }

  std::unordered_set<const void*> seen_;
};

GraphEdge edge_of(const at::Tensor& loss) { return torch::autograd::impl::gradient_edge(loss); }

bool can_be_walked(const at::Tensor& loss) { return loss.grad_fn() && loss.numel() == 1; }

std::vector<at::Tensor> leaves_of(const at::Tensor& loss) {
  std::vector<at::Tensor> leaves;
  std::unordered_set<const void*> seen;
  std::vector<GraphEdge> left = {edge_of(loss)};
  while (!left.empty()) {
    const auto edge = left.back();
    left.pop_back();
    if (!edge.is_valid() || !seen.insert(edge.function.get()).second) {
      continue;
    }
    if (const auto* leaf = node_at<torch::autograd::AccumulateGrad>(edge)) {
      leaves.push_back(leaf->variable);
    }
    std::ranges::copy(edge.function->next_edges(), std::back_inserter(left));
  }
  return leaves;
}

}  // namespace

std::vector<LossTerm> terms_of(const at::Tensor& loss) {
  return can_be_walked(loss) ? TermWalk(edge_of(loss)).terms
                             : std::vector<LossTerm>{{.kind = TermKind::unknown}};
}

at::Tensor weighted(const at::Tensor& loss, double factor) {
  if (factor == 0 && can_be_walked(loss)) {
    const auto zeroed = [](auto gradients, const auto& /*inputs*/) {
      for (auto& gradient : gradients) {
        gradient = gradient.defined() ? at::zeros_like(gradient) : gradient;
      }
      return gradients;
    };
    const TermWalk walk(edge_of(loss));
    for (const auto& division : walk.divisions) {  // Its gradient would be 0 / 0.
      division.function->add_post_hook(
          std::make_unique<torch::autograd::utils::LambdaPostHook>(zeroed));
    }
  }
  return factor == 1 ? loss : loss.mul(factor);
}

std::string check_trained(const at::Tensor& loss, const std::vector<at::Tensor>& known) {
  std::unordered_set<const void*> trained;
  for (const auto& tensor : known) {
    trained.insert(tensor.unsafeGetTensorImpl());
  }
  auto others = leaves_of(loss);
  std::erase_if(others, [&](auto& leaf) { return trained.contains(leaf.unsafeGetTensorImpl()); });
  if (others.empty()) {
    return {};
  }
  return c10::str("the loss has a gradient for a tensor of shape ", others.front().sizes(),
                  " that this run does not train. To train it, make it a parameter of the model, "
                  "or give it to an optimizer of your own");
}

}  // namespace autotrainer
