# The 15 MTEB sets of Efficient-DLM (arXiv 2512.14067, Table 4), in six categories.
#   python main.py mteb --ckpt_path MODEL --config configs/suites/mteb_efficient_dlm.yaml
# Pooling, attention and the mean over categories are the paper's, and are no settings: see docs/suites/mteb.md.
# mteb recommends a `.v2` of some sets. Their data differ, so the names stay the paper's.
tasks:
  - SciFact  # paper: retrieval
  - ArguAna  # paper: retrieval
  - NFCorpus  # paper: retrieval
  - StackOverflowDupQuestions  # paper: reranking
  - SciDocsRR  # paper: reranking
  - BiorxivClusteringS2S  # paper: clustering
  - MedrxivClusteringS2S  # paper: clustering
  - TwentyNewsgroupsClustering  # paper: clustering
  - SprintDuplicateQuestions  # paper: pair classification
  - Banking77Classification  # paper: classification
  - EmotionClassification  # paper: classification
  - MassiveIntentClassification  # paper: classification
  - STS17  # paper: STS
  - SICK-R  # paper: STS
  - STSBenchmark  # paper: STS
languages: [eng]  # ours: `en` of MassiveIntentClassification, and `en-en` of STS17
splits: [test]  # ours: MassiveIntentClassification would otherwise average in its validation split
max_length: 512  # ours
