// Asks for an answer, reads the details of an error, and retries where that can help.
// Run stubs.sh first. An argument sets max_tokens.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	octavo "example/octavo"
)

func main() {
	log.SetFlags(0)
	address := os.Getenv("OCTAVO_ADDRESS")
	if address == "" {
		address = "127.0.0.1:50051"
	}
	maxTokens := 40
	if len(os.Args) > 1 {
		maxTokens, _ = strconv.Atoi(os.Args[1])
	}
	connection, err := grpc.Dial(address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	messages := []*octavo.ChatMessage{{Role: "user", Content: "Name three rivers."}}
	request := &octavo.GenerateRequest{
		Input:    &octavo.GenerateRequest_Chat{Chat: &octavo.Chat{Messages: messages}},
		Sampling: &octavo.Sampling{Temperature: proto.Float32(0)},
		Stopping: &octavo.Stopping{MaxTokens: proto.Int32(int32(maxTokens))},
	}
	for attempt := 1; ; attempt++ {
		reply, err := octavo.NewGenerationServiceClient(connection).Generate(ctx, request)
		if err == nil {
			fmt.Println(reply.Choices[0].Text)
			return
		}
		wait := explain(status.Convert(err))
		if wait == 0 || attempt == 5 {
			os.Exit(1)
		}
		time.Sleep(wait)
	}
}

// explain logs a failure. It returns how long to wait before a retry, or 0 if none would help.
func explain(failure *status.Status) (wait time.Duration) {
	log.Printf("%s: %s", failure.Code(), failure.Message())
	// This program cancels no call, so Canceled means that the server's port was closing.
	if failure.Code() == codes.Unavailable || failure.Code() == codes.Canceled {
		wait = time.Second
	}
	for _, detail := range failure.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			log.Printf("domain=%s reason=%s field=%s", detail.Domain, detail.Reason, detail.Metadata["field"])
		case *errdetails.RetryInfo:
			wait = time.Duration(detail.RetryDelay.Seconds) * time.Second
		}
	}
	return wait
}
