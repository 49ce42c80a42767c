"""The native CPU path: a whole step of a Llama-family model in one call to a C++ kernel."""
