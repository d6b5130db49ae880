# TriviaQA, closed-book.
model:
  class_path: QuestionAnswering
  max_new_tokens: 32
data:
  class_path: TriviaQA
