#include "formula.hpp"

#include <cmath>
#include <locale>
#include <map>
#include <poputil/exceptions.hpp>
#include <sstream>

namespace tf_ipu_ops {
namespace {

// Reads JSON that holds only lists, numbers and plain words.
class Reader {
public:
  explicit Reader(const std::string &text) {
    std::string spaced;
    for (char c : text) {
      if (c == '[' || c == ']') spaced += {' ', c, ' '};
      else spaced += c == ',' || c == '"' ? ' ' : c;
    }
    words.str(spaced);
    word();
  }

  void open() { require(word() == "["); }

  // Consumes the end of a list, if that comes next.
  bool closes() { return next == "]" && word() == "]"; }

  std::string word() {
    const std::string current = next;
    next.clear();
    words >> next;
    return current;
  }

  poplar::Type type() {
    const std::map<std::string, poplar::Type> types = {
        {"float32", poplar::FLOAT}, {"float16", poplar::HALF}, {"int32", poplar::INT}, {"bool", poplar::BOOL}};
    const std::string name = word();
    if (!types.count(name)) throw poputil::poplibs_error("tf_ipu_ops: the IPU has no dtype '" + name + "'");
    return types.at(name);
  }

  double number() {
    const std::map<std::string, double> named = {
        {"NaN", NAN}, {"Infinity", INFINITY}, {"-Infinity", -INFINITY}, {"true", 1}, {"false", 0}};
    const std::string text = word();
    if (named.count(text)) return named.at(text);
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    double value = 0;
    require(stream >> value && stream.eof());
    return value;
  }

  std::size_t indexBelow(std::size_t size) {
    const double index = number();
    require(index >= 0 && index < size);
    return static_cast<std::size_t>(index);
  }

  static void require(bool condition) {
    if (!condition) throw poputil::poplibs_error("tf_ipu_ops: the formula is malformed");
  }

private:
  std::istringstream words;
  std::string next;
};

Node readNode(Reader &reader, const Formula &formula) {
  reader.open();
  Node node{reader.word(), reader.type(), {}, 0};
  if (node.op == "input") node.value = reader.indexBelow(formula.inputTypes.size());
  if (node.op == "const") node.value = reader.number();
  while (!reader.closes()) node.args.push_back(reader.indexBelow(formula.nodes.size()));
  return node;
}

} // namespace

Formula parseFormula(const std::string &text) {
  Reader reader(text);
  Formula formula;
  reader.open();
  for (reader.open(); !reader.closes();) formula.inputTypes.push_back(reader.type());
  for (reader.open(); !reader.closes();) formula.nodes.push_back(readNode(reader, formula));
  for (reader.open(); !reader.closes();) formula.outputs.push_back(reader.indexBelow(formula.nodes.size()));
  Reader::require(reader.closes() && !formula.inputTypes.empty() && !formula.outputs.empty());
  return formula;
}

} // namespace tf_ipu_ops
