#pragma once

#include <random>
#include <string>
#include <string_view>

namespace gradwatch::testing {

// Sets one field of a recording to a value at some edge. A change of bytes cannot, since a longer
// number breaks the lengths of the messages around it.
std::string MutateField(std::string_view recording, std::mt19937& random);

}  // namespace gradwatch::testing
