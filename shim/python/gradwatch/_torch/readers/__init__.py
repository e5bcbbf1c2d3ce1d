"""Each reader hands one kind of tensor to the C++ Rank."""
