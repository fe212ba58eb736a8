// cuDNN's descriptors, and graphs of ops made of them. NVIDIA's own C++ layer over these, cudnn-frontend, would add
// twenty seconds to the compilation of every file.
#pragma once

#include <cudnn.h>

#include <bit>
#include <deque>
#include <memory>
#include <pullback/backend/cuda/device/runtime.hpp>

// cudnn-frontend works around faults in the backward pass of attention up to 9.15.
static_assert(CUDNN_VERSION >= 91600, "pullback needs cuDNN 9.16 or later");

namespace pullback::cuda {

inline void check(cudnnStatus_t status, std::string_view call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  std::array<char, 512> reason{};
  cudnnGetLastErrorString(reason.data(), reason.size());
  fail("cuda", call, " failed: ", cudnnGetErrorString(status), ' ', reason.data());
}

namespace dnn {

class Descriptor {
 public:
  using Name = cudnnBackendAttributeName_t;
  using Type = cudnnBackendAttributeType_t;

  explicit Descriptor(cudnnBackendDescriptorType_t type) {
    cudnnBackendDescriptor_t made = nullptr;
    check(cudnnBackendCreateDescriptor(type, &made), "cudnnBackendCreateDescriptor");
    raw_.reset(made);
  }

  cudnnBackendDescriptor_t raw() const { return raw_.get(); }

  void set_all(Name name, Type type, std::size_t count, const void* values) const {
    check(cudnnBackendSetAttribute(raw(), name, type, static_cast<Index>(count), values), "cudnnBackendSetAttribute");
  }
  template <class T>
  void set(Name name, Type type, T value) const {
    set_all(name, type, 1, &value);
  }
  void set(Name name, const Descriptor& part) const { set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, part.raw()); }
  void set(Name name, std::span<const Index> values) const {
    set_all(name, CUDNN_TYPE_INT64, values.size(), values.data());
  }

  /// Returns how many values there are, which may be more than the `room` for them.
  std::size_t get_all(Name name, Type type, std::size_t room, void* values) const {
    Index count = 0;
    check(cudnnBackendGetAttribute(raw(), name, type, static_cast<Index>(room), &count, values),
          "cudnnBackendGetAttribute");
    return to_size(count);
  }

  void finalize() const { check(cudnnBackendFinalize(raw()), "cudnnBackendFinalize"); }

 private:
  struct Destroy {
    void operator()(void* raw) const { static_cast<void>(cudnnBackendDestroyDescriptor(raw)); }
  };

  std::unique_ptr<void, Destroy> raw_;
};

inline cudnnDataType_t data_type(DType type) {
  switch (type) {
    case DType::Float32: return CUDNN_DATA_FLOAT;
    case DType::Float64: return CUDNN_DATA_DOUBLE;
    case DType::BFloat16: return CUDNN_DATA_BFLOAT16;
    case DType::Float16: return CUDNN_DATA_HALF;
    case DType::Int32: return CUDNN_DATA_INT32;
    case DType::Int64: return CUDNN_DATA_INT64;
    default: return CUDNN_DATA_BOOLEAN;
  }
}

/// A tensor in a graph.
struct Value {
  const Descriptor* descriptor;
  Array4 array;
};

/// What a plan is called with: pointers to the arguments in the order that they were declared, and to these.
struct Signature {
  struct Constant {
    Index id;
    std::array<std::byte, 4> value;
  };

  std::vector<Index> arguments;
  std::vector<Constant> constants;
};

class OpGraph {
 public:
  /// An input or an output, in memory that is aligned to `dnn_alignment`.
  Value argument(const Array4& array) {
    signature_.arguments.push_back(next_id_);
    return tensor(array, Kind::Argument);
  }

  template <class T>
    requires(sizeof(T) == 4)
  Value constant(T value) {
    signature_.constants.push_back({next_id_, std::bit_cast<std::array<std::byte, 4>>(value)});
    return tensor(Array4::dense(dtype_of<T>, {1, 1, 1, 1}), Kind::Constant);
  }

  /// A result that need never reach memory.
  Value temporary(const Array4& array) { return tensor(array, Kind::Temporary); }

  /// Lives as long as the graph.
  const Descriptor& add(cudnnBackendDescriptorType_t type) { return parts_.emplace_back(type); }

  /// An op, with each of its tensors. It is finalized along with the graph.
  const Descriptor& add_op(cudnnBackendDescriptorType_t type,
                           std::initializer_list<std::pair<Descriptor::Name, Value>> tensors) {
    const Descriptor& op = add(type);
    for (const auto& [name, value] : tensors) op.set(name, *value.descriptor);
    ops_.push_back(&op);
    return op;
  }

  /// `inputs` are x, or x and b, or x, b and the condition under which x is chosen.
  Value pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Value> inputs, const Value& y,
                  DType arithmetic = DType::Float32, Index axis = -1) {
    const Descriptor& maths = add(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    maths.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode);
    maths.set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, data_type(arithmetic));
    if (axis >= 0) maths.set(CUDNN_ATTR_POINTWISE_AXIS, CUDNN_TYPE_INT64, axis);
    maths.finalize();
    const Descriptor& op =
        add_op(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, {{CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y}});
    op.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, maths);
    constexpr std::array names{CUDNN_ATTR_OPERATION_POINTWISE_XDESC, CUDNN_ATTR_OPERATION_POINTWISE_BDESC,
                               CUDNN_ATTR_OPERATION_POINTWISE_TDESC};
    for (std::size_t i = 0; const Value& input : inputs) op.set(names[i++], *input.descriptor);
    return y;
  }
  /// To a temporary of `type` that is shaped like the first input.
  Value pointwise(cudnnPointwiseMode_t mode, std::initializer_list<Value> inputs, DType type = DType::Float32) {
    return pointwise(mode, inputs, temporary(inputs.begin()->array.as(type)), type);
  }

  /// Each element's position along an axis of `x`.
  Value index(const Value& x, Index axis, DType type) {
    return pointwise(CUDNN_POINTWISE_GEN_INDEX, {x}, temporary(x.array.as(type)), DType::Float32, axis);
  }

  /// Over the axes along which y is shorter.
  Value reduce(cudnnReduceTensorOp_t kind, const Value& x, const Value& y) {
    const Descriptor& maths = add(CUDNN_BACKEND_REDUCTION_DESCRIPTOR);
    maths.set(CUDNN_ATTR_REDUCTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
    maths.set(CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, kind);
    maths.finalize();
    add_op(CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR,
           {{CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x}, {CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y}})
        .set(CUDNN_ATTR_OPERATION_REDUCTION_DESC, maths);
    return y;
  }

  Value matmul(const Value& a, const Value& b, const Value& c) {
    const Descriptor& maths = add(CUDNN_BACKEND_MATMUL_DESCRIPTOR);
    maths.set(CUDNN_ATTR_MATMUL_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
    maths.finalize();
    add_op(CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, {{CUDNN_ATTR_OPERATION_MATMUL_ADESC, a},
                                                       {CUDNN_ATTR_OPERATION_MATMUL_BDESC, b},
                                                       {CUDNN_ATTR_OPERATION_MATMUL_CDESC, c}})
        .set(CUDNN_ATTR_OPERATION_MATMUL_DESC, maths);
    return c;
  }

  Value transposed(const Value& x, DType type) {
    const Value y = temporary(x.array.transposed().as(type));
    add_op(CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR,
           {{CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x}, {CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y}});
    return y;
  }

  const std::vector<const Descriptor*>& ops() const { return ops_; }
  const Signature& signature() const { return signature_; }

 private:
  enum class Kind : std::uint8_t { Argument, Constant, Temporary };

  Value tensor(const Array4& array, Kind kind) {
    const Descriptor& made = add(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
    made.set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, data_type(array.type));
    made.set(CUDNN_ATTR_TENSOR_DIMENSIONS, array.sizes);
    made.set(CUDNN_ATTR_TENSOR_STRIDES, array.strides);
    made.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, next_id_++);
    made.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, dnn_alignment);
    made.set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, kind == Kind::Temporary);
    made.set(CUDNN_ATTR_TENSOR_IS_BY_VALUE, CUDNN_TYPE_BOOLEAN, kind == Kind::Constant);
    made.finalize();
    return {&made, array};
  }

  std::deque<Descriptor> parts_;
  std::vector<const Descriptor*> ops_;
  Signature signature_;
  Index next_id_ = 1;
};

}  // namespace dnn
}  // namespace pullback::cuda
