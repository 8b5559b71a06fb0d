// For a source that has only our own code, before any other header. It leaves out libstdc++'s Bessel
// functions and the like, which take a third of the time that a small op takes to compile.
#pragma once

#define _GLIBCXX_BITS_SPECFUN_H 1
