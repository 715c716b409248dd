#pragma once

// Everything that a training program needs. Include torch's own headers beside it.

#include "autotrainer/data/image_loader.h"
#include "autotrainer/data/tensor_loader.h"
#include "autotrainer/device/autocast.h"
#include "autotrainer/device/scaler.h"
#include "autotrainer/plan/info.h"
#include "autotrainer/system/host.h"
#include "autotrainer/system/job.h"
#include "autotrainer/system/machine.h"
#include "autotrainer/system/network.h"
#include "autotrainer/train/autotune.h"
#include "autotrainer/train/doctor.h"
#include "autotrainer/train/evaluate.h"
#include "autotrainer/train/prepare.h"
#include "autotrainer/train/ranks.h"
#include "autotrainer/train/step.h"
