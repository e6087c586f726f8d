# @package _global_
# deepscan train NEON/annotations.csv -o crowns-v1 recipe=crowns-v1
backbone: timm/resnet18.a1_in1k
gsd: 0.1
colour_jitter: 1.4
undergrowth: 0.4
max_steps: 2000
lr: 0.002
# The highest within 0.01 of the best F1 on held-out sites: flights hold more open ground than plots.
score_thresh: 0.39
preload_images: true
