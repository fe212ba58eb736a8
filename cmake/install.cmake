# The headers, a CMake package with a component for each optional target that is on, and an archive of the two.
# No installed file holds an absolute path, so the folder may be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(TARGET pullback_compiled)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/pullback)
  set(any_architecture "")
  set(CPACK_SYSTEM_NAME ${CMAKE_SYSTEM_NAME}-${CMAKE_SYSTEM_PROCESSOR})
else()
  set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/pullback)
  set(any_architecture ARCH_INDEPENDENT)
  set(CPACK_SYSTEM_NAME headers)
endif()

install(DIRECTORY include/pullback TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)
install(TARGETS pullback EXPORT pullback-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT pullback-targets NAMESPACE pullback:: DESTINATION ${package_dir})

# Each component has a file of its own, so that only those who ask for it need what it depends on.
set(installed_components "")
foreach(component IN ITEMS compiled cuda distributed io)
  if(TARGET pullback_${component})
    set_target_properties(pullback_${component} PROPERTIES EXPORT_NAME ${component})
    install(TARGETS pullback_${component} EXPORT pullback-${component})
    install(EXPORT pullback-${component} NAMESPACE pullback:: DESTINATION ${package_dir})
    list(APPEND installed_components ${component})
  endif()
endforeach()

configure_file(cmake/pullback-config.cmake.in pullback-config.cmake @ONLY)
# Before 1.0, a minor version may break the one before it.
write_basic_package_version_file(pullback-config-version.cmake COMPATIBILITY SameMinorVersion ${any_architecture})
install(FILES ${PROJECT_BINARY_DIR}/pullback-config.cmake ${PROJECT_BINARY_DIR}/pullback-config-version.cmake
        DESTINATION ${package_dir})

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES /\\.git/ /__pycache__/ ^${PROJECT_SOURCE_DIR}/build/ ^${PROJECT_BINARY_DIR}/)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
