// Which sanitizer this file is built with. GCC and Clang each have their own way to say.
#pragma once

#ifdef __has_feature
#define PULLBACK_HAS_FEATURE(name) __has_feature(name)
#else
#define PULLBACK_HAS_FEATURE(name) 0
#endif

#if defined(__SANITIZE_ADDRESS__) || PULLBACK_HAS_FEATURE(address_sanitizer)
#define PULLBACK_ADDRESS_SANITIZER
#endif
#if defined(__SANITIZE_THREAD__) || PULLBACK_HAS_FEATURE(thread_sanitizer)
#define PULLBACK_THREAD_SANITIZER
#endif
