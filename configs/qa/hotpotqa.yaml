# HotpotQA, closed-book. --data.paragraphs=true shows its ten paragraphs.
model:
  class_path: QuestionAnswering
data:
  class_path: HotpotQA
