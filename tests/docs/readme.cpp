#include <snippets/README.inc>
