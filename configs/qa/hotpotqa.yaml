# HotpotQA, closed-book. --data.paragraphs=true shows its ten paragraphs.
model:
  class_path: QuestionAnswering
  max_new_tokens: 32
data:
  class_path: HotpotQA
