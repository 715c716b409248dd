// Decodes and transforms each image of a batch into the batch's memory, and reports or retries the
// images that failed.

#include "image/pending_batch.h"

#include <stdexcept>

#include "image/dice.h"

namespace autotrainer::image {
namespace {

std::string sides_of(Size size) {
  return std::to_string(size.width) + "x" + std::to_string(size.height);
}

Array as_array(const Decoded& decoded) {
  const auto [height, width] = decoded.size;
  if (height < 1 || width < 1 || std::ssize(decoded.rgb) != std::int64_t{3} * height * width) {
    throw std::runtime_error("the decoder gave " + std::to_string(decoded.rgb.size()) +
                             " bytes for " + sides_of(decoded.size) + " pixels. Give 3 for each");
  }
  return {.data = decoded.rgb.data(),
          .size = decoded.size,
          .row_stride = std::ptrdiff_t{3} * width,
          .column_stride = 3,
          .channel_stride = 1};
}

}  // namespace

PendingBatch::PendingBatch(std::vector<Sample> samples, std::uint64_t seed, const Shared& shared)
    : samples_(std::move(samples)), seed_(seed), shared_(shared), errors_(samples_.size()) {}

std::size_t PendingBatch::grain() const {
  constexpr std::int64_t kPixels = 1 << 14;
  const auto* array = std::get_if<Array>(&samples_.front().source);
  return array == nullptr
             ? 1
             : 1 + (kPixels / (1 + (std::int64_t{array->size.height} * array->size.width)));
}

std::string PendingBatch::name_of(std::size_t position) const {
  const auto& sample = samples_[position];
  const auto* path = std::get_if<std::filesystem::path>(&sample.source);
  return path != nullptr ? path->string() : "image " + std::to_string(sample.index);
}

std::byte* PendingBatch::place_for(std::size_t position, const Plan& plan) {
  const auto bytes = plan.bytes();
  const auto size = plan.size;
  const std::scoped_lock lock(mutex_);
  if (!batch_.memory) {
    batch_ = {.memory = shared_.allocate(bytes * samples_.size()),
              .count = std::ssize(samples_),
              .size = size,
              .form = plan.output};
    first_ready_ = position;
  }
  if (size != batch_.size) {
    throw std::runtime_error("it comes out as " + sides_of(size) + ", and " +
                             name_of(first_ready_) + " of the same batch as " +
                             sides_of(batch_.size) +
                             ". End the transforms with a crop, or a resize to a fixed size");
  }
  return batch_.memory.get() + (position * bytes);
}

Source PendingBatch::source_of(std::size_t position, Scratch& scratch) const {
  const auto& source = samples_[position].source;
  if (const auto* array = std::get_if<Array>(&source)) {
    return {.pixels = *array, .size = array->size};
  }
  const auto file = read_file(std::get<std::filesystem::path>(source), scratch);
  return {.pixels = file,
          .size = size_of(file),
          .cache = shared_.cache.get(),
          .key = shared_.cache ? hash_of(std::as_bytes(file)) : 0};
}

void PendingBatch::render_from(const Source& source, std::size_t position, Scratch& scratch) {
  SeededDice dice(mixed(mixed(seed_, position), samples_[position].index));
  Planner planner(source.size, {.channels = shared_.channels}, shared_.options.pixel_limit);
  planner.add(shared_.transforms, dice);
  const auto plan = std::move(planner).finish();
  execute(plan, source, scratch, place_for(position, plan));
}

void PendingBatch::render(std::size_t position, Scratch& scratch) noexcept {
  try {
    render_from(source_of(position, scratch), position, scratch);
  } catch (...) {
    errors_[position] = std::current_exception();
  }
}

void PendingBatch::settle(std::size_t position, Scratch& scratch) {
  const auto failure = [&](const std::string& cause) {
    return std::runtime_error("Cannot load " + name_of(position) + ": " + cause + ".");
  };
  try {
    std::rethrow_exception(errors_[position]);
  } catch (const Undecodable& error) {
    if (!shared_.options.decoder) {
      throw failure(error.what() + std::string(". Replace or remove it, or give a decoder"));
    }
  } catch (const std::exception& error) {
    throw failure(error.what());
  }
  // The decoder's own errors pass through unchanged, since they may be Python exceptions.
  const auto decoded =
      shared_.options.decoder(std::get<std::filesystem::path>(samples_[position].source));
  try {
    render_from({.pixels = as_array(decoded), .size = decoded.size}, position, scratch);
  } catch (const std::exception& error) {
    throw failure(error.what());
  }
}

Rendered PendingBatch::finish(Scratch& scratch) {
  for (std::size_t position = 0; position < size(); ++position) {
    if (errors_[position]) {
      settle(position, scratch);
    }
  }
  return std::move(batch_);
}

}  // namespace autotrainer::image
