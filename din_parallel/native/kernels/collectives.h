// Collectives through shared memory. Each blocks its thread, so a plan must put them in one order.

#include <algorithm>
#include <cstring>
#include <numeric>
#include <vector>

#include "../shared/shared.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/framework/shape_inference.h"
#include "tensorflow/core/lib/core/errors.h"

namespace {

using namespace tensorflow;

// runtime/collectives.py looks for these words.
#define MEET(context) \
  OP_REQUIRES(context, din_parallel_barrier(), errors::Aborted("another rank has failed"))
#define REQUIRE_ALIKE(context, condition) \
  OP_REQUIRES(context, condition, errors::InvalidArgument("the ranks' tensors differ in shape"))

struct Stopwatch {
  const double began = din_parallel_now();
  ~Stopwatch() { din_parallel_count_seconds(din_parallel_now() - began); }
};

// Walks through tensors as if they were one, which saves joining and splitting them.
template <typename T>
class Cursor {
 public:
  void Add(const Tensor& tensor) {
    parts_.emplace_back(const_cast<T*>(tensor.flat<T>().data()), tensor.NumElements());
  }

  // Calls `visit(elements, offset, length)` for each piece of the next `count` elements.
  template <typename Visit>
  void Advance(int64_t count, Visit visit) {
    for (int64_t offset = 0; offset < count;) {
      auto& part = parts_[next_];
      const int64_t length = std::min(part.second, count - offset);
      if (length) visit(part.first, offset, length);
      part.first += length, part.second -= length, offset += length;
      next_ += !part.second;
    }
  }

 private:
  std::vector<std::pair<T*, int64_t>> parts_;
  size_t next_ = 0;
};

// Calls `visit(row, column, offset, length)` for each row's piece of `count` elements from `start`.
template <typename Visit>
void ForEachRow(int64_t start, int64_t count, int64_t width, Visit visit) {
  if (count <= 0) return;
  for (int64_t row = start / width, column = start % width, offset = 0; offset < count; ++row) {
    const int64_t length = std::min(width - column, count - offset);
    visit(row, column, offset, length);
    offset += length, column = 0;
  }
}

int64_t RowElements(const Tensor& tensor) {
  TensorShape shape = tensor.shape();
  shape.set_dim(0, 1);
  return shape.num_elements();
}

template <typename T>
T* Elements(slot& of) {
  return reinterpret_cast<T*>(of.data);
}

template <typename T>
void Add(const T* first, const T* second, T* sum, int64_t length) {
#pragma GCC ivdep
  for (int64_t i = 0; i < length; ++i) sum[i] = first[i] + second[i];
}

template <typename T>
class Allreduce : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    Stopwatch stopwatch;
    const int rank = din_parallel_rank(), ranks = din_parallel_group_size();
    const bool counts = context->input(context->num_outputs()).template scalar<bool>()();
    Cursor<T> terms, sums;
    int64_t total = 0;
    for (int i = 0; i < context->num_outputs(); ++i) {
      const Tensor& term = context->input(i);
      terms.Add(term);
      total += term.NumElements();
      Tensor* sum;
      OP_REQUIRES_OK(context, context->forward_input_or_allocate_output({i}, i, term.shape(), &sum));
      sums.Add(*sum);
    }
    int64_t done = 0;
    do {
      const int64_t count = std::min<int64_t>(total - done, SLOT_BYTES / sizeof(T));
      slot* slots = din_parallel_next_slots();
      slots[rank].count = total;
      terms.Advance(count, [&](T* term, int64_t offset, int64_t length) {
        T* own = Elements<T>(slots[rank]) + offset;
        counts ? std::copy_n(term, length, own) : std::fill_n(own, length, T());
      });
      MEET(context);
      for (int other = 0; other < ranks; ++other) REQUIRE_ALIKE(context, slots[other].count == total);
      if (ranks == 2) {
        sums.Advance(count, [&](T* sum, int64_t offset, int64_t length) {
          Add(Elements<T>(slots[0]) + offset, Elements<T>(slots[1]) + offset, sum, length);
        });
      } else {
        // Each rank adds up one slice, into rank 0's slot.
        const int64_t start = count * rank / ranks, length = count * (rank + 1) / ranks - start;
        T* sum = Elements<T>(slots[0]);
        for (int other = 1; other < ranks; ++other)
          Add(sum + start, Elements<T>(slots[other]) + start, sum + start, length);
        MEET(context);
        sums.Advance(count, [&](T* to, int64_t offset, int64_t n) { std::copy_n(sum + offset, n, to); });
      }
      done += count;
    } while (done < total);
  }
};

// Rank r of N gets rows r, r + N and so on of the sum.
template <typename T>
class ReduceScatter : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    Stopwatch stopwatch;
    const int rank = din_parallel_rank(), ranks = din_parallel_group_size();
    const Tensor& term = context->input(0);
    const bool counts = context->input(1).template scalar<bool>()();
    OP_REQUIRES(context, term.dims(), errors::InvalidArgument("a scalar has no rows to scatter"));
    const int64_t total = term.NumElements(), width = RowElements(term);
    TensorShape shape = term.shape();
    shape.set_dim(0, (term.dim_size(0) + ranks - 1 - rank) / ranks);
    Tensor* shard;
    OP_REQUIRES_OK(context, context->allocate_output(0, shape, &shard));
    int64_t done = 0;
    do {
      const int64_t count = std::min<int64_t>(total - done, SLOT_BYTES / sizeof(T));
      const T* own = term.flat<T>().data() + done;
      slot* slots = din_parallel_next_slots();
      slots[rank].count = total, slots[rank].row_size = width;
      T* sent = Elements<T>(slots[rank]);
      if (!counts) own = std::fill_n(sent, count, T()) - count;
      ForEachRow(done, count * counts, width, [&](int64_t row, int64_t, int64_t at, int64_t length) {
        if (row % ranks != rank) std::copy_n(own + at, length, sent + at);
      });
      MEET(context);
      for (int other = 0; other < ranks; ++other)
        REQUIRE_ALIKE(context, slots[other].count == total && slots[other].row_size == width);
      auto of = [&](int other) { return other == rank ? own : Elements<T>(slots[other]); };
      T* sums = shard->flat<T>().data();
      ForEachRow(done, count, width, [&](int64_t row, int64_t column, int64_t at, int64_t length) {
        if (row % ranks != rank) return;
        T* sum = sums + row / ranks * width + column;
        if (ranks == 1) std::copy_n(own + at, length, sum);
        for (int other = 1; other < ranks; ++other)
          Add(other == 1 ? of(0) + at : sum, of(other) + at, sum, length);
      });
      done += count;
    } while (done < total);
  }
};

// Each rank sends the others stretches of its rows, whose lengths `splits` gives.
class Alltoall : public OpKernel {
 public:
  using OpKernel::OpKernel;

  void Compute(OpKernelContext* context) override {
    Stopwatch stopwatch;
    const int rank = din_parallel_rank(), ranks = din_parallel_group_size();
    const Tensor &rows = context->input(0), &splits = context->input(1);
    OP_REQUIRES(context, rows.dims() && splits.NumElements() == ranks,
                errors::InvalidArgument("an all-to-all needs rows, and a length for each rank"));
    const int64_t row_size = RowElements(rows) * DataTypeSize(rows.dtype());
    slot* slots = din_parallel_next_slots();
    slots[rank].count = rows.dim_size(0), slots[rank].row_size = row_size;
    std::copy_n(splits.flat<int32_t>().data(), ranks, Elements<int32_t>(slots[rank]));
    MEET(context);
    Tensor *arrived, *received;
    OP_REQUIRES_OK(context, context->allocate_output(1, splits.shape(), &received));
    // For each sender: where this rank's bytes start among its own, and where they go.
    std::vector<int64_t> from(ranks), to(ranks + 1);
    int64_t longest = 0, count = 0;
    for (int other = 0; other < ranks; ++other) {
      REQUIRE_ALIKE(context, slots[other].row_size == row_size);
      const int32_t* lengths = Elements<int32_t>(slots[other]);
      from[other] = std::accumulate(lengths, lengths + rank, int64_t{0}) * row_size;
      count += received->flat<int32_t>()(other) = lengths[rank];
      to[other + 1] = count * row_size;
      longest = std::max(longest, slots[other].count * row_size);
    }
    TensorShape shape = rows.shape();
    shape.set_dim(0, count);
    OP_REQUIRES_OK(context, context->allocate_output(0, shape, &arrived));
    char* bytes = const_cast<char*>(arrived->tensor_data().data());
    for (int64_t done = 0; done < longest; done += SLOT_BYTES) {
      slots = din_parallel_next_slots();
      const int64_t own = std::min<int64_t>(rows.tensor_data().size() - done, SLOT_BYTES);
      if (own > 0) std::memcpy(slots[rank].data, rows.tensor_data().data() + done, own);
      MEET(context);
      for (int other = 0; other < ranks; ++other) {
        const int64_t start = std::max(from[other], done);
        const int64_t end = std::min(from[other] + to[other + 1] - to[other], done + SLOT_BYTES);
        char* place = bytes + to[other] + start - from[other];
        if (start < end) std::memcpy(place, slots[other].data + start - done, end - start);
      }
    }
  }
};

// The ranks' rows come one rank after the other, or else in turns, which undoes a reduce-scatter.
class Allgather : public OpKernel {
 public:
  explicit Allgather(OpKernelConstruction* context) : OpKernel(context) {
    OP_REQUIRES_OK(context, context->GetAttr("in_turns", &in_turns_));
  }

  void Compute(OpKernelContext* context) override {
    Stopwatch stopwatch;
    const int rank = din_parallel_rank(), ranks = din_parallel_group_size();
    const Tensor& part = context->input(0);
    OP_REQUIRES(context, part.dims(), errors::InvalidArgument("a scalar has no rows to gather"));
    TensorShape shape = part.shape();
    const int64_t row_size = RowElements(part) * DataTypeSize(part.dtype());
    // Where each rank's bytes start in the result, and where the last one's end.
    std::vector<int64_t> starts(ranks + 1);
    Tensor* whole = nullptr;
    for (int64_t done = 0, longest = 1; done < longest; done += SLOT_BYTES) {
      auto piece = [&](int64_t size) { return std::min<int64_t>(size - done, SLOT_BYTES); };
      slot* slots = din_parallel_next_slots();
      slots[rank].count = part.dim_size(0), slots[rank].row_size = row_size;
      const int64_t own = piece(part.tensor_data().size());
      if (own > 0) std::memcpy(slots[rank].data, part.tensor_data().data() + done, own);
      MEET(context);
      if (!whole) {
        int64_t rows = 0;
        for (int other = 0; other < ranks; ++other) {
          REQUIRE_ALIKE(context, slots[other].row_size == row_size);
          rows += slots[other].count;
          starts[other + 1] = rows * row_size;
          longest = std::max(longest, slots[other].count * row_size);
        }
        for (int other = 0; other < ranks * in_turns_; ++other)
          REQUIRE_ALIKE(context, slots[other].count == (rows + ranks - 1 - other) / ranks);
        shape.set_dim(0, rows);
        OP_REQUIRES_OK(context, context->allocate_output(0, shape, &whole));
      }
      char* bytes = const_cast<char*>(whole->tensor_data().data());
      for (int other = 0; other < ranks; ++other) {
        const int64_t size = piece(starts[other + 1] - starts[other]);
        const char* theirs = slots[other].data;
        if (!in_turns_ && size > 0) std::memcpy(bytes + starts[other] + done, theirs, size);
        ForEachRow(done, size * in_turns_, row_size, [&](int64_t row, int64_t column, int64_t at, int64_t n) {
          std::memcpy(bytes + (row * ranks + other) * row_size + column, theirs + at, n);
        });
      }
    }
  }

 private:
  bool in_turns_;
};

// For an op whose first result has its first input's shape, but for the number of rows.
Status OtherRows(shape_inference::InferenceContext* context) {
  shape_inference::ShapeHandle shape;
  Status status = context->ReplaceDim(context->input(0), 0, context->UnknownDim(), &shape);
  if (status.ok()) context->set_output(0, shape);
  if (context->num_outputs() > 1) context->set_output(1, context->input(1));
  return status;
}

}  // namespace

REGISTER_OP("DinParallelAllreduce")
    .Input("terms: N * T")
    .Input("counts: bool")
    .Output("sums: N * T")
    .Attr("N: int")
    .Attr("T: {float, double, int32, int64}")
    .SetIsStateful()
    .SetShapeFn([](shape_inference::InferenceContext* context) {
      for (int i = 0; i < context->num_outputs(); ++i) context->set_output(i, context->input(i));
      return Status();
    });

REGISTER_OP("DinParallelAllgather")
    .Input("part: T")
    .Output("whole: T")
    .Attr("T: {float, double, int32, int64}")
    .Attr("in_turns: bool = false")
    .SetIsStateful()
    .SetShapeFn(OtherRows);

REGISTER_OP("DinParallelReduceScatter")
    .Input("term: T")
    .Input("counts: bool")
    .Output("shard: T")
    .Attr("T: {float, double, int32, int64}")
    .SetIsStateful()
    .SetShapeFn(OtherRows);

REGISTER_OP("DinParallelAlltoall")
    .Input("rows: T")
    .Input("splits: int32")
    .Output("arrived: T")
    .Output("received_splits: int32")
    .Attr("T: {float, double, int32, int64}")
    .SetIsStateful()
    .SetShapeFn(OtherRows);

#define REGISTER_SUM(op, type) \
  REGISTER_KERNEL_BUILDER(Name("DinParallel" #op).Device(DEVICE_CPU).TypeConstraint<type>("T"), op<type>)
#define REGISTER_SUMS(type)      \
  REGISTER_SUM(Allreduce, type); \
  REGISTER_SUM(ReduceScatter, type)
REGISTER_SUMS(float);
REGISTER_SUMS(double);
REGISTER_SUMS(EnumToDataType<DT_INT32>::Type);
REGISTER_SUMS(EnumToDataType<DT_INT64>::Type);
REGISTER_KERNEL_BUILDER(Name("DinParallelAlltoall").Device(DEVICE_CPU), Alltoall);
REGISTER_KERNEL_BUILDER(Name("DinParallelAllgather").Device(DEVICE_CPU), Allgather);
