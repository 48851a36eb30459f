// Where the two backward kernels on tensor cores keep things. A line has the first side's panels, and then the second's.
#pragma once

#include "attention_tiles.cuh"
#include "backward_row.cuh"

namespace fc {

// `ByKey` counts the words that a stage has for each key. The flags say which products there are besides the first scores.
template <class Element, int Depth, int Width, int TileM, int TileN, int Stages, int ByKey, bool SecondScores, bool FirstSums, bool SecondSums>
struct BackwardShape {
  using T = Element;
  static constexpr int kDepth = Depth, kWidth = Width, kTileN = TileN, kStages = Stages;
  static constexpr bool kSecondScores = SecondScores, kFirstSums = FirstSums, kSecondSums = SecondSums;
  static constexpr int kSecond = (Depth + 63) / 64, kPanels = kSecond + (Width + 63) / 64;

  struct Sums { f32 first[1][FirstSums ? Depth / 2 : 1], second[1][SecondSums ? Width / 2 : 1]; };

  const u32 memory = tile_memory();

  FC_FUNCTION u32 row_lines(int panel) const { return memory + panel * TileM * 128; }
  FC_FUNCTION u32 key_lines(int stage, int panel) const { return row_lines(kPanels) + (stage * kPanels + panel) * TileN * 128; }
  FC_FUNCTION u32 by_key(int stage) const { return key_lines(Stages, 0) + stage * ByKey * TileN * 4; }
};

}  // namespace fc
