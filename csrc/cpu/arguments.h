// Reads a call's keyword arguments. Tensors are read through their Python methods, so nothing links to torch.
#pragma once

#include <pybind11/pybind11.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "matmul.h"

namespace fastdims {

namespace py = pybind11;

// A shape is written as "B T H+M". The first tensor with a name sets its size, and each later one must agree,
// so no kernel can be led outside its memory. Sums and multiples are declared with `define`.
class Arguments {
 public:
  explicit Arguments(py::dict values) : values_(std::move(values)) {}

  py::object operator[](const char* name) const { return values_[name]; }
  bool has(const char* name) const { return values_.contains(name) && !values_[name].is_none(); }
  template <class Value>
  Value get(const char* name) const {
    return values_[name].template cast<Value>();
  }

  Index size(const std::string& name) const { return sizes_.at(name); }
  void define(const std::string& name, Index size) {
    if (auto [known, is_new] = sizes_.emplace(name, size); !is_new && known->second != size)
      throw py::value_error(name + " must be " + std::to_string(size) + ", not " +
                            std::to_string(known->second));
  }
  void forget(const std::string& name) { sizes_.erase(name); }

  // A tensor to read, converted and made contiguous if need be.
  template <class Number = float>
  const Number* input(const char* name, std::string_view shape) {
    return input<Number>(values_[name], name, shape);
  }
  template <class Number = float>
  const Number* input(py::handle tensor, const char* name, std::string_view shape) {
    return address<Number>(converted<Number>(tensor).attr("contiguous")(), name, shape);
  }
  template <class Number = float>
  const Number* optional_input(const char* name, std::string_view shape) {
    return has(name) ? input<Number>(name, shape) : nullptr;
  }

  // A tensor to write, which must be contiguous and of that type already.
  template <class Number = float>
  Number* output(const char* name, std::string_view shape) {
    return output<Number>(values_[name], name, shape);
  }
  template <class Number = float>
  Number* output(py::object tensor, const char* name, std::string_view shape) {
    if (!converted<Number>(tensor).attr("contiguous")().is(tensor))
      throw py::value_error(std::string(name) + " must be contiguous and of the kernel's type");
    return address<Number>(tensor, name, shape);
  }
  template <class Number = float>
  Number* optional_output(const char* name, std::string_view shape) {
    return has(name) ? output<Number>(name, shape) : nullptr;
  }

  // An input if `Number` is const, and else an output.
  template <class Number>
  Number* field(py::object tensor, const char* name, std::string_view shape) {
    if constexpr (std::is_const_v<Number>)
      return input(tensor, name, shape);
    else
      return output(tensor, name, shape);
  }
  template <class Number>
  Number* field(const char* name, std::string_view shape) {
    return field<Number>(values_[name], name, shape);
  }

  // A matrix, or a batch of them, to read in its own layout. `shape` names the batch too.
  Matrices matrices(const char* name, std::string_view shape) {
    py::object tensor = converted<float>(values_[name]);
    if (tensor.attr("dim")().cast<int>() == 2) tensor = tensor.attr("unsqueeze")(0);
    const float* data = address<float>(tensor, name, shape);
    const auto [batch, row, column] = tensor.attr("stride")().cast<std::tuple<Index, Index, Index>>();
    return {.first = {.data = data, .row_stride = row, .column_stride = column}, .batch_stride = batch};
  }

 private:
  // Torch returns the very tensor if it has the type.
  template <class Number>
  static py::object converted(py::handle tensor) {
    return tensor.attr(std::is_same_v<Number, float>  ? "float"
                       : std::is_same_v<Number, bool> ? "bool"
                                                      : "long")();
  }

  template <class Number>
  Number* address(py::object tensor, const char* name, std::string_view shape) {
    if (!tensor.attr("is_cpu").cast<bool>()) throw py::value_error(std::string(name) + " must be on the CPU");
    if (!has_shape(tensor, shape))
      throw py::value_error(std::string(name) + " must have the shape " + std::string(shape));
    held_.push_back(tensor);
    // Torch gives an empty tensor no address, and to the kernels null means absent.
    static Number nothing;
    const auto data = tensor.attr("data_ptr")().cast<std::uintptr_t>();
    if (data == 0 && tensor.attr("numel")().cast<Index>() > 0)
      throw py::value_error(std::string(name) + " has no memory");
    return data ? reinterpret_cast<Number*>(data) : &nothing;
  }

  bool has_shape(py::handle tensor, std::string_view names) {
    for (py::handle dimension : tensor.attr("shape")) {
      if (names.empty()) return false;
      const std::string_view name = names.substr(0, names.find(' '));
      names.remove_prefix(std::min(names.size(), name.size() + 1));
      const Index size = dimension.cast<Index>();
      if (name != "_" && sizes_.emplace(name, size).first->second != size) return false;
    }
    return names.empty();
  }

  py::dict values_;
  std::map<std::string, Index> sizes_;
  std::vector<py::object> held_;  // converted copies must outlive the kernel
};

}  // namespace fastdims
