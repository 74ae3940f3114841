# MFNet, colour and thermal, with CMX's settings.
extends: paper-nyu
depth_encoding: linear-grey
