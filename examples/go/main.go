// Streams an answer. It reads the details of an error, retries when a retry can help, and
// resumes a broken stream.
// Run stubs.sh first. An argument sets max_tokens.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strconv"
	"strings"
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
	client := octavo.NewGenerationServiceClient(connection)
	for attempt := 1; ; attempt++ {
		err := stream(ctx, client, request)
		if err == nil {
			fmt.Println()
			return
		}
		wait := explain(status.Convert(err))
		// If the server was never reached, a wrong address is more likely than an outage.
		if wait == 0 || (attempt == 1 && strings.Contains(err.Error(), "while dialing")) {
			os.Exit(1)
		}
		time.Sleep(wait)
	}
}

// stream prints what arrives, and records it in the request's Resume for the next attempt.
func stream(ctx context.Context, client octavo.GenerationServiceClient, request *octavo.GenerateRequest) error {
	replies, err := client.StreamGenerate(ctx, request)
	if err != nil {
		return err
	}
	for {
		reply, err := replies.Recv()
		if err != nil {
			return err
		}
		if request.Resume == nil {
			request.Resume = &octavo.Resume{}
		}
		resume := request.Resume
		if len(reply.Checkpoint) > 0 {
			resume.Checkpoint = reply.Checkpoint
		}
		for _, choice := range reply.Choices {
			for len(resume.Choices) <= int(choice.Index) {
				resume.Choices = append(resume.Choices, &octavo.ResumedChoice{})
			}
			delivered := resume.Choices[choice.Index]
			delivered.TokenIds = append(delivered.TokenIds, choice.TokenIds...)
			fmt.Print(choice.Text)
		}
		if reply.Usage != nil { // the last message, so a later error loses nothing
			return nil
		}
	}
}

// explain logs a failure. It returns how long to wait before a retry, or 0 if a retry is useless.
func explain(failure *status.Status) (wait time.Duration) {
	log.Printf("%s: %s", failure.Code(), failure.Message())
	switch failure.Code() {
	case codes.Unavailable, codes.Canceled: // this program cancels no call, so the port was closing
		wait = time.Second / 2
	case codes.Unknown, codes.Internal:
		if len(failure.Details()) == 0 { // a proxy has lost the server
			wait = time.Second / 2
		}
	}
	for _, detail := range failure.Details() {
		switch detail := detail.(type) {
		case *errdetails.ErrorInfo:
			log.Printf("domain=%s reason=%s field=%s", detail.Domain, detail.Reason, detail.Metadata["field"])
		case *errdetails.RetryInfo:
			wait = detail.RetryDelay.AsDuration()
		}
	}
	return wait
}
