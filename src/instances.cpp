// The templates that instances.hpp promises.
#define PULLBACK_BUILDS_INSTANCES
#include <pullback/pullback.hpp>
