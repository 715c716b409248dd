# Finds the image decoders, and makes the imported target autotrainer_codecs of them.

include(CheckCXXSymbolExists)

add_library(autotrainer_codecs INTERFACE IMPORTED)
foreach(codec "jpeg;jpeglib.h;libjpeg-turbo" "png;png.h;libpng")
  list(POP_FRONT codec name header conda)
  find_path(${name}_INCLUDE_DIR ${header} HINTS "${core_prefix}/include" NO_CMAKE_ENVIRONMENT_PATH)
  find_library(${name}_LIBRARY ${name} HINTS "${core_prefix}/lib" NO_CMAKE_ENVIRONMENT_PATH)
  find_path(${name}_INCLUDE_DIR ${header})
  find_library(${name}_LIBRARY ${name})
  autotrainer_need(${name}_INCLUDE_DIR lib${name} lib${name}-dev ${conda})
  autotrainer_need(${name}_LIBRARY lib${name} lib${name}-dev ${conda})
  target_include_directories(autotrainer_codecs INTERFACE "${${name}_INCLUDE_DIR}")
  target_link_libraries(autotrainer_codecs INTERFACE "${${name}_LIBRARY}")
  get_filename_component(folder "${${name}_LIBRARY}" DIRECTORY)
  list(APPEND codec_folders "${folder}")
endforeach()

set(CMAKE_REQUIRED_LIBRARIES autotrainer_codecs)
check_cxx_symbol_exists(jpeg_crop_scanline "cstdio;jpeglib.h" JPEG_CAN_CROP)
unset(CMAKE_REQUIRED_LIBRARIES)
autotrainer_need(JPEG_CAN_CROP "A libjpeg that is libjpeg-turbo" libjpeg-dev libjpeg-turbo)
